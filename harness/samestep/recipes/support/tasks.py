"""What a script can be asked to do. Besides training, these are the further runs that some checks need."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers

from samestep.recipes import _textbook
from samestep.recipes.support import data
from samestep.recipes.support.run import Run
from samestep.recipes.support.user_function import load_function
from samestep.records import changes
from samestep.records.intent import LOGITS_FILE
from samestep.records.job import RunFolder
from samestep.records.script import BUILT_IN_TRAINERS, Task, Training
from samestep.records.tokens import FIRST_WORD
from samestep.worker import config_defaults
from samestep.worker.compat import accelerate_api, accepts
from samestep.worker.probe import Probe
from samestep.worker.refusals import Misconfigured

_RECIPES = {name: importlib.import_module(f"samestep.recipes.{name}").build for name in BUILT_IN_TRAINERS}


def perform(training: Training, folder: RunFolder) -> None:
    _TASKS[training.task](Run(training, folder, _RECIPES))


def _train(run: Run) -> None:
    job, probe = run.job, run.probe
    if not job.announces_training:
        probe.begin()
    trainer = (_RECIPES[job.trainer] if job.is_built_in else load_function(job.trainer))(run)
    if not hasattr(trainer, "train"):
        if not probe.started and not probe.recording.trained_unannounced:
            raise Misconfigured(f"{job.trainer} neither returned a Trainer nor trained")
        return
    probe.intent.steps, probe.intent.export = job.steps, _export_folder(run, trainer)
    probe.begin_trainer(trainer)
    if hasattr(trainer, "add_callback"):
        _prepare(trainer, job)
    if run.states_losses_of and job.precision != "fp16":  # without its scale, a gradient in fp16 underflows
        _state_losses(run.states_losses_of, probe)
    trainer.train()
    if probe.intent.export:
        trainer.save_model(probe.intent.export)
        _save_logits(run, getattr(trainer, "model_wrapped", trainer.model), trainer.accelerator.device)


def _export_folder(run: Run, trainer: Any) -> str | None:
    return str(run.output_dir) if run.job.exports and hasattr(trainer, "save_model") else None


def _prepare(trainer: Any, job: Training) -> None:
    class SaveOnce(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            control.should_save = state.global_step == job.saves_at

    accelerate_api.start_loss_scale_low(trainer.accelerator)
    if job.saves_at and accepts(trainer.train, "resume_from_checkpoint"):
        trainer.add_callback(SaveOnce())
    if job.data == "some-images":
        changes.note("Rows are not shuffled, so that only the first rank has an image in each step.")
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)


def _state_losses(accelerator: Any, probe: Probe) -> None:
    """A reference that runs the same loop on the same ranks shares a `backward` that scales the loss wrongly."""
    backward = accelerator.backward

    def backward_after_stating(loss: Any, **options: Any) -> None:
        probe.add_local_gradient(loss / accelerator.gradient_accumulation_steps)
        backward(loss, **options)

    accelerator.backward = backward_after_stating


def _reload(run: Run) -> None:
    folder, is_scorer = Path(run.job.task_input["folder"]), run.job.task_input["is_scorer"]
    if (folder / "adapter_config.json").exists():
        import peft

        model = peft.PeftModel.from_pretrained(run.load_model(scorer=is_scorer), str(folder))
    else:
        model = run.model_class("reward" if is_scorer else "policy").from_pretrained(str(folder), **run.load_options())
    _save_logits(run, model, next(model.parameters()).device)


def _defaults(run: Run) -> None:
    run.probe.recording.defaults = config_defaults.read_defaults(run.job.task_input["classes"], str(run.output_dir))


def _save_logits(run: Run, model: Any, device: Any) -> None:
    tokens = torch.arange(FIRST_WORD, len(data.VOCABULARY), device=device).view(4, -1)
    model.eval()  # DeepSpeed's `eval` returns nothing, so the call cannot be chained
    with torch.no_grad(), run.probe.unseen():
        output = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), output_hidden_states=True)
    logits = (output[0] if isinstance(output, tuple) else output).logits  # PPO's wrapper adds the values
    if run.rank == 0:
        run.output_dir.mkdir(exist_ok=True)
        numpy.save(run.output_dir / LOGITS_FILE, logits.float().cpu().numpy())


_TASKS: dict[Task, Callable[[Run], None]] = {
    "train": _train,
    "textbook": _textbook.take_step,
    "reload": _reload,
    "defaults": _defaults,
}
