"""What a job can ask of its ranks. Besides plain training, these are the further runs that some checks need."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from samestep.worker import config_defaults, oracle, trainers
from samestep.worker.compat import accepts, loading_api
from samestep.worker.models import data
from samestep.worker.refusals import Misconfigured, Unsupported
from samestep.worker.run import Run


def perform(run: Run) -> None:
    _TASKS[run.job.task](run)
    run.probe.finish(with_tensors=not run.job.is_measuring)


def _train(run: Run) -> None:
    trainer = trainers.prepare(run)
    if hasattr(trainer, "train"):
        trainer.train()
    if not run.probe.started:
        raise Misconfigured(f"{run.job.trainer} neither returned a Trainer nor called run.probe.begin")


def _gradients(run: Run) -> None:
    run.probe.keeps_gradients = True
    _train(run)


def _resumable_trainer(run: Run) -> Any:
    trainer = trainers.prepare(run)
    if not hasattr(trainer, "add_callback") or not accepts(trainer.train, "resume_from_checkpoint"):
        raise Unsupported("this trainer cannot resume from a checkpoint")
    return trainer


def _checkpoint(run: Run) -> None:
    class SaveOnce(transformers.TrainerCallback):  # type: ignore[misc]
        """Makes the Trainer save a checkpoint after one chosen step."""

        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            control.should_save = state.global_step == run.job.task_input["step"]

    trainer = _resumable_trainer(run)
    trainer.add_callback(SaveOnce())
    trainer.train()


def _resume(run: Run) -> None:
    run.probe.steps_before = run.job.task_input["step"]
    checkpoint = Path(run.job.task_input["folder"]) / f"checkpoint-{run.probe.steps_before}"
    loading_api.let_old_trainers_load_checkpoints()
    _resumable_trainer(run).train(resume_from_checkpoint=str(checkpoint))


def _export(run: Run) -> None:
    trainer = trainers.prepare(run)
    if not hasattr(trainer, "save_model"):
        raise Unsupported("this trainer has no save_model")
    trainer.train()
    trainer.save_model(str(run.output_dir))
    run.probe.add_logits(_logits(getattr(trainer, "model_wrapped", trainer.model), trainer.accelerator.device))


def _reload(run: Run) -> None:
    folder, is_scorer = Path(run.job.task_input["folder"]), run.job.task_input["is_scorer"]
    if (folder / "adapter_config.json").exists():
        import peft

        model = peft.PeftModel.from_pretrained(run.load_model(scorer=is_scorer), str(folder))
    else:
        model = run.model_class("reward" if is_scorer else "policy").from_pretrained(str(folder), **run.load_options())
    run.probe.add_logits(_logits(model, next(model.parameters()).device))


def _defaults(run: Run) -> None:
    run.probe.add_defaults(config_defaults.read_defaults(run.job.task_input["classes"], str(run.output_dir)))


def _logits(model: Any, device: Any) -> Any:
    tokens = torch.arange(data.UNKNOWN + 1, len(data.VOCABULARY), device=device).view(4, -1)
    model.eval()  # DeepSpeed's `eval` returns nothing, so the call cannot be chained
    with torch.no_grad():
        output = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), output_hidden_states=True)
    return (output[0] if isinstance(output, tuple) else output).logits  # PPO's wrapper adds the values


_TASKS: dict[str, Callable[[Run], None]] = {
    "train": _train,
    "gradients": _gradients,
    "oracle": oracle.take_step,
    "checkpoint": _checkpoint,
    "resume": _resume,
    "export": _export,
    "reload": _reload,
    "defaults": _defaults,
}
