"""What a trainer's driver is given, whether built in or a user's `path.py:function`."""

from __future__ import annotations

import functools
import importlib
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy
import transformers

from samestep.records import changes
from samestep.records.job import UNREACHED_NORM, BuiltInTrainer, Job, RunFolder
from samestep.records.trace import Reference, Trace
from samestep.worker.compat import peft_api, transformers_api, trl_api
from samestep.worker.models import data, images, loading, samplers, sampling
from samestep.worker.models.checkpoints import Checkpoints
from samestep.worker.recorder.recorder import Recorder
from samestep.worker.refusals import Misconfigured

LEARNING_RATE = 0.1
MOMENTUM = 0.5
#: Adam moves every weight by about its learning rate. With the usual epsilon, even one whose gradient is only noise.
_ADAPTIVE = {"learning_rate": 1e-3, "adam_epsilon": 1e-3}
#: The pinned arguments that no setting of the case asked for, and that change what is trained.
_AFFECT_TRAINING = (
    *("optim", "max_grad_norm", "learning_rate", "adam_epsilon", "accelerator_config"),
    *("gradient_checkpointing", "pad_to_multiple_of", "average_tokens_across_devices"),
)
_EVALUATION_BATCH = "per_device_eval_batch_size"
#: A prime, so that the batches do not divide among the ranks.
_EVALUATION_BATCHES = 7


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
        self.probe.watch_clipping()
        self.probe.inspect(job.inspection)
        self.output_dir = folder.output
        self._checkpoints = Checkpoints(job, folder.scratch / f"rank-{trace.rank}")
        self._trace = trace
        self._models = models
        self._provided: dict[str, Any] = {}
        self._has_images = job.data.endswith("images")
        if job.data == "chat":
            self.tokenizer.chat_template = data.CHAT_TEMPLATE
        policy = self._checkpoints.skeleton("policy")
        if job.layout.mesh.tensor > 1:
            self.probe.whole_shapes = {name: tuple(value.shape) for name, value in policy.named_parameters()}
        if self._has_images:
            _ = self.images  # found now, while the model is still a plain one
        transformers.set_seed(job.seed)
        _refuse_misfits(job, policy)

    def equals(self, reference: Reference) -> None:
        """Declare the run that this one is mathematically equal to. The default is `full_batch`."""
        if reference not in typing.get_args(Reference):
            raise Misconfigured(f"unknown reference {reference!r} (valid: {', '.join(typing.get_args(Reference))})")
        self._trace.reference = reference

    def shares_samples(self, steps: int) -> None:
        """Declare that this many steps take their rows from one batch of samples, and add up to one step on it."""
        self._trace.steps_per_sample = steps

    @property
    def has_router(self) -> bool:
        return hasattr(transformers_api.text_config(self._checkpoints.skeleton("policy")), "output_router_logits")

    def build(self, trainer: str) -> Any:
        """A built-in trainer, ready to be changed or to train."""
        return self._built_in(trainer)(self)

    def dataset(self, kind: str, rows_per_step: int | None = None) -> Any:
        """The made-up training set: the case's `rows`, or else whole batches for its steps."""
        job = self.job
        count = job.rows or (rows_per_step or job.batch_size) * (job.steps_per_epoch or job.steps)
        rows = self._with_images(data.make_rows(kind, count, job.seed, ragged=job.ragged_rows, stretch=job.row_stretch))
        self._trace.promised_rows = [data.marks_of(row) for row in rows]
        if job.data != "stream":
            return data.as_dataset(rows)
        order = samplers.as_on_several_ranks(range(count), job)
        return data.as_dataset([rows[index] for index in order]).to_iterable_dataset()

    def evaluation(self, kind: str) -> dict[str, Any]:
        """The trainer's arguments for evaluation, if `trainer_args` turn it on."""
        if not transformers_api.asks_for_evaluation(self.job.trainer_args):
            return {}
        # Rows of one length make a mean of means the mean over tokens, however the batches are dealt out.
        count = _EVALUATION_BATCHES * self.job.trainer_args.get(_EVALUATION_BATCH, 1)
        rows = self._with_images(
            data.make_rows(kind, count, self.job.seed + 1, ragged=False, stretch=self.job.row_stretch)
        )
        gathered = {"compute_metrics": _describe_predictions} if kind == "tokens" and not self._has_images else {}
        return {"eval_dataset": data.as_dataset(rows), **gathered}

    @functools.cached_property
    def images(self) -> images.ImageForm:
        """How the policy takes an image. Its `collate` makes batches of the rows of `dataset("tokens")`."""
        return images.find_form(self._checkpoints.skeleton("policy"))

    def _with_images(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self._has_images or "input_ids" not in rows[0]:
            return rows
        every = self.job.batch_size if self.job.data == "some-images" else 1
        return [row if index % every else self.images.into(row) for index, row in enumerate(rows)]

    def model_class(self, role: str = "policy") -> Any:
        return self._checkpoints.model_class(role)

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
        return peft_api.lora_config(self._checkpoints.skeleton("policy"), task_type, dora=self.job.adapter == "dora")

    def with_adapter(self, model: Any) -> Any:
        config = self.peft_config()
        return model if config is None else importlib.import_module("peft").get_peft_model(model, config)

    def arguments(self, config_class: Any, *, without: Collection[str] = (), **defaults: Any) -> Any:
        """A `TrainingArguments` subclass filled in for this run, then with `defaults`, then with `trainer_args`.

        `without` names those of the last that the caller passes on by itself.
        """
        job = self.job
        pinned = {
            "output_dir": str(self.output_dir),
            "per_device_train_batch_size": job.micro_batch_size,
            "gradient_accumulation_steps": job.grad_accum,
            # A stream has no length from which the Trainer could count the steps.
            **({"num_train_epochs": job.epochs} if job.epochs and job.data != "stream" else {"max_steps": job.steps}),
            "seed": job.seed,
            # Adam cancels a gradient that is wrong by a factor, and turns noise into whole steps.
            "optim": "sgd",
            "learning_rate": LEARNING_RATE,
            "bf16": job.precision == "bf16",
            "fp16": job.precision == "fp16",
            # Its default differs between releases, and the reentrant kind hides a rank's own gradient.
            "gradient_checkpointing": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        if not job.clips:
            pinned["max_grad_norm"] = UNREACHED_NORM
        if job.row_multiple:
            pinned["pad_to_multiple_of"] = job.row_multiple
        if job.load_by == "path" and job.attention != "auto":
            pinned["model_init_kwargs"] = {"attn_implementation": job.attention}
        if trl_api.may_count_tokens(config_class):
            pinned["average_tokens_across_devices"] = job.layout.data_parallel_size > 1 or job.ranks > 1
        chosen = {name: value for name, value in job.trainer_args.items() if name not in without}
        if transformers_api.asks_for_evaluation(chosen):
            chosen[_EVALUATION_BATCH] = chosen.get(_EVALUATION_BATCH, 1) * job.evaluation_factor
        has_sgd = chosen.get("optim", "sgd") == "sgd" and "optimizer" not in job.deepspeed_optimization
        ours = {**pinned, **defaults, **({} if has_sgd else _ADAPTIVE)}
        altered = (name for name in ours if name in _AFFECT_TRAINING and name in config_class.__dataclass_fields__)
        unused = () if has_sgd else ("optim",)
        if pins := ", ".join(f"{name}={ours[name]}" for name in altered if name not in (*chosen, *unused)):
            changes.note(f"These training arguments are pinned: {pins}.")
        return transformers_api.make_config(config_class, ours, chosen)

    def with_momentum(self, trainer_class: Any) -> Any:
        """The class, with momentum in its default SGD. Without it there would be no optimizer state to audit."""
        if "optim" in self.job.trainer_args or "optimizer" in self.job.deepspeed_optimization:
            return trainer_class

        def create_optimizer(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            optimizer = trainer_class.create_optimizer(trainer, *args, **kwargs)
            changes.note(f"SGD has a momentum of {MOMENTUM}.")
            for group in (optimizer.defaults, *optimizer.param_groups):
                group["momentum"] = MOMENTUM
            used = [group for group in optimizer.param_groups if group["params"]]
            # DeepSpeed drops empty groups behind the scheduler's back. An old stack gets a newer torch from us,
            # which refuses that, so it would fail for a pair that its users never had.
            is_deepspeed = self.job.layout.mode.zero_stage is not None
            if (
                is_deepspeed
                and len(used) < len(optimizer.param_groups)
                and transformers_api.predates_strict_schedulers()
            ):
                changes.note("Empty parameter groups are dropped, because the stack's torch is newer than its Trainer.")
                optimizer.param_groups[:] = used
            return optimizer

        return type(trainer_class.__name__, (trainer_class,), {"create_optimizer": create_optimizer})


def _describe_predictions(gathered: Any) -> dict[str, float]:
    """Numbers that change if a gathered prediction is lost, repeated or out of order."""
    logits = gathered.predictions[0] if isinstance(gathered.predictions, tuple) else gathered.predictions
    sizes = numpy.linalg.norm(logits[:, 0].astype(float), axis=-1)
    places = numpy.arange(1, len(logits) + 1)
    return {
        "gathered_predictions": len(logits),
        "gathered_logits": float(sizes @ places),
        "gathered_labels": float(gathered.label_ids[:, 0] @ places[: len(gathered.label_ids)]),
    }


def _refuse_misfits(job: Job, model: Any) -> None:
    classes = {type(layer).__name__ for layer in model.modules()}
    for name in str((job.user_config or {}).get("fsdp_transformer_layer_cls_to_wrap") or "").split(","):
        if name.strip() and name.strip() not in classes and isinstance(job.workload, BuiltInTrainer):
            raise Misconfigured(
                f"the FSDP config wraps {name.strip()}, which this model lacks; set `model` to one that has it"
            )
