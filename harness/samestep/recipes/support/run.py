"""What a trainer's function is given, whether it is a recipe or a user's `path.py:function`."""

from __future__ import annotations

import functools
import importlib
import os
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy
import transformers

from samestep.recipes.support import data, images, intents, loading, sampling
from samestep.recipes.support.checkpoints import Checkpoints
from samestep.records import changes
from samestep.records.intent import Reference
from samestep.records.job import RunFolder
from samestep.records.script import Training
from samestep.worker.compat import peft_api, transformers_api, trl_api
from samestep.worker.probe import Probe
from samestep.worker.refusals import Misconfigured

#: The usual rates would move a tiny model's weights by little more than their rounding.
LEARNING_RATE = 1e-3
#: The pinned arguments that no setting of the case asked for, and that change what is trained.
_AFFECT_TRAINING = ("learning_rate", "accelerator_config", "pad_to_multiple_of", "average_tokens_across_devices")
_EVALUATION_BATCH = "per_device_eval_batch_size"
#: A prime, so that the batches do not divide among the ranks.
_EVALUATION_BATCHES = 7


class Run:
    """What one rank builds its training from: the job, and the tiny models and rows."""

    def __init__(self, job: Training, folder: RunFolder, recipes: Mapping[str, Callable[[Run], Any]]) -> None:
        self.job = job
        self.rank = int(os.environ.get("RANK", 0))
        self.tokenizer = data.make_tokenizer()
        self.probe = Probe.current
        self.output_dir = folder.output
        #: The accelerator of a loop whose losses are differentiated a second time, apart from its `backward`.
        self.states_losses_of: Any = None
        self._recipes = recipes
        self._checkpoints = Checkpoints(job, folder.scratch / f"rank-{self.rank}")
        self._provided: dict[str, Any] = {}
        self._has_images = job.data.endswith("images")
        self._samples_words = False
        if job.data == "chat":
            self.tokenizer.chat_template = data.CHAT_TEMPLATE
        if self._has_images:
            _ = self.images  # found now, while the model is still a plain one
        policy = self._checkpoints.skeleton("policy")
        is_cut = job.layout.mesh.tensor > 1
        self.probe.set_up({name: tuple(value.shape) for name, value in policy.named_parameters() if is_cut})
        intents.declare(job, self.probe.recording, int(os.environ.get("LOCAL_RANK", 0)))
        transformers.set_seed(job.seed)
        _refuse_misfits(job, policy)

    def equals(self, reference: Reference) -> None:
        """Declare the run that this one is mathematically equal to. The default is `full_batch`."""
        if reference not in typing.get_args(Reference):
            raise Misconfigured(f"unknown reference {reference!r} (valid: {', '.join(typing.get_args(Reference))})")
        self.probe.intent.reference = self.probe.intent.reference and reference

    def shares_samples(self, steps: int) -> None:
        """Declare that this many steps take their rows from one batch of samples, and add up to one step on it."""
        self.probe.intent.steps_per_sample = steps

    @property
    def has_router(self) -> bool:
        return hasattr(transformers_api.text_config(self._checkpoints.skeleton("policy")), "output_router_logits")

    def build(self, trainer: str) -> Any:
        """A built-in trainer, ready to be changed or to train."""
        if trainer not in self._recipes:
            raise Misconfigured(f"unknown trainer {trainer!r} (valid: {', '.join(self._recipes)})")
        return self._recipes[trainer](self)

    def dataset(self, kind: str, rows_per_step: int | None = None) -> Any:
        """The made-up training set: the case's `rows`, or else whole batches for its steps."""
        job = self.job
        count = job.rows or (rows_per_step or job.rows_per_step) * (job.steps_per_epoch or job.steps)
        rows = self._with_images(data.make_rows(kind, count, job.seed, ragged=job.ragged_rows, stretch=job.row_stretch))
        self.probe.intent.rows = [] if job.trainer_args.get("packing") else [data.marks_of(row) for row in rows]
        return data.as_dataset(rows).to_iterable_dataset() if job.data == "stream" else data.as_dataset(rows)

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
        every = self.job.rows_per_step if self.job.data == "some-images" else 1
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
        self.probe.name_model(role, model)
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
        """Make `generate` draw only words, and end rows at different lengths. Replays are given the same draws."""
        if not self._samples_words:
            self._samples_words = True
            sampling.sample_words(self.job)

    def reference_model(self, *, also_with_adapter: bool = False) -> Any | None:
        """The reference model, or None where the trainer is left to make its own, or to switch the adapter off."""
        by_default = self.job.adapter == "none" or also_with_adapter
        separate = by_default if self.job.ref_model == "auto" else self.job.ref_model == "separate"
        return self.load_model("reference") if separate else None

    def peft_config(self, task_type: str = "CAUSAL_LM") -> Any | None:
        """The LoRA config. It is None without an adapter, and for a policy that was provided with one."""
        layers = policy.modules() if (policy := self.probe.model("policy")) is not None else ()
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
            "learning_rate": LEARNING_RATE,
            "bf16": job.precision == "bf16",
            "fp16": job.precision == "fp16",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        if job.row_multiple:
            pinned["pad_to_multiple_of"] = job.row_multiple
        if job.load_by == "path" and job.attention != "auto":
            pinned["model_init_kwargs"] = {"attn_implementation": job.attention}
        if trl_api.may_count_tokens(config_class):
            pinned["average_tokens_across_devices"] = job.layout.data_parallel_size > 1 or job.ranks > 1
        chosen = {name: value for name, value in job.trainer_args.items() if name not in without}
        if transformers_api.asks_for_evaluation(chosen):
            chosen.setdefault(_EVALUATION_BATCH, 1)
        ours = {**pinned, **defaults}
        altered = (name for name in ours if name in _AFFECT_TRAINING and name in config_class.__dataclass_fields__)
        if pins := ", ".join(f"{name}={ours[name]}" for name in altered if name not in chosen):
            changes.note(f"These training arguments are pinned: {pins}.")
        return transformers_api.make_config(config_class, ours, chosen)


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


def _refuse_misfits(job: Training, model: Any) -> None:
    classes = {type(layer).__name__ for layer in model.modules()}
    for name in str((job.layout.user_config or {}).get("fsdp_transformer_layer_cls_to_wrap") or "").split(","):
        if name.strip() and name.strip() not in classes and job.is_built_in:
            raise Misconfigured(
                f"the FSDP config wraps {name.strip()}, which this model lacks; set `model` to one that has it"
            )
