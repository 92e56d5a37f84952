"""What a trainer's driver is given, whether built in or a user's `path.py:function`."""

from __future__ import annotations

import importlib
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import transformers

from samestep.records import changes
from samestep.records.job import UNREACHED_NORM, BuiltInTrainer, Job, RunFolder
from samestep.records.trace import Reference, Trace
from samestep.worker.compat import peft_api, transformers_api, trl_api
from samestep.worker.models import data, loading, sampling
from samestep.worker.models.checkpoints import Checkpoints
from samestep.worker.recorder.recorder import Recorder
from samestep.worker.refusals import Misconfigured

LEARNING_RATE = 0.1
MOMENTUM = 0.5
#: Adam moves every weight by about its learning rate. With the usual epsilon, even one whose gradient is only noise.
_ADAPTIVE = {"learning_rate": 1e-3, "adam_epsilon": 1e-3}
#: The pinned arguments that no setting of the case asked for, and that change what is trained.
_AFFECT_TRAINING = (
    *("optim", "max_grad_norm", "learning_rate", "adam_epsilon", "lr_scheduler_type"),
    *("gradient_checkpointing", "pad_to_multiple_of", "loss_type", "average_tokens_across_devices"),
)


class Run:
    """What one rank's driver builds its training from: the job, the tiny models and rows, and the recorder."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        trace: Trace,
        models: dict[str, Any],
        built_in: Callable[[str], Callable[[Run], Any]],
    ) -> None:
        self._built_in = built_in
        self.job = job
        self.rank = trace.rank
        self.tokenizer = data.make_tokenizer()
        self.probe = Recorder(folder, trace, models, data.row_texts)
        self.output_dir = folder.output
        self._checkpoints = Checkpoints(job, folder.scratch / f"rank-{trace.rank}")
        self._trace = trace
        self._models = models
        self._provided: dict[str, Any] = {}
        transformers.set_seed(job.seed)
        _refuse_misfits(job, self._checkpoints.skeleton("policy"))

    def equals(self, reference: Reference) -> None:
        """Declare the run that this one is mathematically equal to. The default is `full_batch`."""
        if reference not in typing.get_args(Reference):
            raise Misconfigured(f"unknown reference {reference!r} (valid: {', '.join(typing.get_args(Reference))})")
        self._trace.reference = reference

    def build(self, trainer: str) -> Any:
        """A built-in trainer, ready to be changed or to train."""
        return self._built_in(trainer)(self)

    def dataset(self, kind: str, rows_per_step: int | None = None) -> Any:
        """Made-up rows for the run, in whole batches: a ragged last one would rightly differ between world sizes."""
        rows = (rows_per_step or self.job.batch_size) * (self.job.steps_per_epoch or self.job.steps)
        return data.make_dataset(kind, rows, self.job.seed, ragged=self.job.ragged_rows)

    def evaluation(self, kind: str) -> dict[str, Any]:
        """The trainer's `eval_dataset` argument, if `trainer_args` turn evaluation on."""
        if not transformers_api.asks_for_evaluation(self.job.trainer_args):
            return {}
        return {
            "eval_dataset": data.make_dataset(kind, self.job.batch_size, self.job.seed + 1, ragged=self.job.ragged_rows)
        }

    def model_folder(self, role: str = "policy") -> Path:
        """A checkpoint with its tokenizer, for code that loads models by path."""
        folder = self._checkpoints.folder(role)
        self.tokenizer.save_pretrained(folder)
        return folder

    def load_options(self, role: str = "policy", quantization: str | None = None) -> dict[str, Any]:
        """The arguments of `from_pretrained` for this run: type, quantization and device map."""
        by_default = self.job.quantization if role in ("policy", "reference") else "none"
        return loading.load_options(self.job, self._checkpoints.skeleton(role), quantization or by_default)

    def load_model(self, role: str = "policy", *, scorer: bool = False, **options: Any) -> Any:
        """Load a role's tiny model. Call it after `arguments`, which sets up the process group and the device.

        With `scorer`, the role is filled by the reward model's checkpoint.
        """
        model = self._provided.pop(role, None)
        if model is None:
            source = "reward" if scorer else role
            options = self.load_options(source, self.job.quantization if scorer else None) | options
            model = self._checkpoints.model_class(source).from_pretrained(
                str(self._checkpoints.folder(source)), **options
            )
        self._models[role] = model
        transformers.set_seed(self.job.seed)  # adapters are drawn next, and loading draws more in some modes
        return model

    def policy_argument(self, *, scorer: bool = False) -> Any:
        """The policy as `load_by` asks for it, for a trainer that takes a model or a path."""
        if self.job.load_by == "path":
            return str(self.model_folder("reward" if scorer else "policy"))
        return self.load_model(scorer=scorer)

    def provide(self, **models: Any) -> None:
        """Hand over models, by role, for the next `build` to take instead of loading its own."""
        self._provided.update(models)

    def use_keyed_sampling(self) -> None:
        """Make `generate` draw the same tokens for a row, whichever rank has it."""
        sampling.use_keyed_sampling(self.job, self.rank, lambda: self.probe.step)

    def reference_model(self, *, also_with_adapter: bool = False) -> Any | None:
        """The reference model, or None where the trainer is left to make its own, or to switch the adapter off."""
        by_default = self.job.adapter == "none" or also_with_adapter
        separate = by_default if self.job.ref_model == "auto" else self.job.ref_model == "separate"
        return self.load_model("reference") if separate else None

    def peft_config(self, task_type: str = "CAUSAL_LM") -> Any | None:
        """The LoRA config. It is None without an adapter, and for a policy that was provided with one."""
        layers = self._models["policy"].modules() if "policy" in self._models else ()
        if self.job.adapter == "none" or any(hasattr(layer, "peft_config") for layer in layers):
            return None
        return peft_api.lora_config(self._checkpoints.skeleton("policy"), task_type)

    def with_adapter(self, model: Any) -> Any:
        config = self.peft_config()
        return model if config is None else importlib.import_module("peft").get_peft_model(model, config)

    def arguments(self, config_class: Any, *, without: Collection[str] = (), **defaults: Any) -> Any:
        """A `TrainingArguments` subclass filled in for this run, then with `defaults`, then with `trainer_args`.

        `without` names those of the last that the caller passes on by itself.
        """
        pinned = {
            "output_dir": str(self.output_dir),
            "per_device_train_batch_size": self.job.micro_batch_size,
            "gradient_accumulation_steps": self.job.grad_accum,
            "max_steps": self.job.steps,
            "seed": self.job.seed,
            # Adam and clipping both cancel a gradient that is wrong by a factor.
            "optim": "sgd",
            "max_grad_norm": UNREACHED_NORM,
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "constant",
            # Defaults that drift between releases.
            "bf16": self.job.precision == "bf16",
            "fp16": self.job.precision == "fp16",
            "gradient_checkpointing": False,
            "pad_to_multiple_of": None,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        if trl_api.may_count_tokens(config_class):
            pinned["average_tokens_across_devices"] = self.job.layout.data_parallel_size > 1
        chosen = {name: value for name, value in self.job.trainer_args.items() if name not in without}
        adaptive = {} if chosen.get("optim", "sgd") == "sgd" else _ADAPTIVE
        ours = {**pinned, **defaults, **adaptive}
        altered = (name for name in ours if name in _AFFECT_TRAINING and name in config_class.__dataclass_fields__)
        if pins := ", ".join(f"{name}={ours[name]}" for name in altered if name not in chosen):
            changes.note(f"These training arguments are pinned: {pins}.")
        return transformers_api.make_config(config_class, ours, chosen)

    def with_momentum(self, trainer_class: Any) -> Any:
        """The class, with momentum in its default SGD. Without it there would be no optimizer state to audit."""
        if "optim" in self.job.trainer_args:
            return trainer_class
        changes.note(f"SGD has a momentum of {MOMENTUM}, and its empty parameter groups are dropped.")

        def create_optimizer(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            optimizer = trainer_class.create_optimizer(trainer, *args, **kwargs)
            # DeepSpeed drops empty groups behind the scheduler's back, which torch 2.10 and later refuse.
            # Old stacks get such a torch from us, so they would fail for a pair that their users never had.
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
            for group in (optimizer.defaults, *optimizer.param_groups):
                group["momentum"] = MOMENTUM
            return optimizer

        return type(trainer_class.__name__, (trainer_class,), {"create_optimizer": create_optimizer})


def _refuse_misfits(job: Job, model: Any) -> None:
    classes = {type(layer).__name__ for layer in model.modules()}
    for name in str((job.user_config or {}).get("fsdp_transformer_layer_cls_to_wrap") or "").split(","):
        if name.strip() and name.strip() not in classes and isinstance(job.workload, BuiltInTrainer):
            raise Misconfigured(
                f"the FSDP config wraps {name.strip()}, which this model lacks; set `model` to one that has it"
            )
