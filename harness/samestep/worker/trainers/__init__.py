"""One driver per trainer. A driver takes a `Run` and returns a Trainer, or reports to the probe by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samestep.worker.compat import accelerate_api
from samestep.worker.recorder.trainer_hooks import TrainerHooks
from samestep.worker.refusals import Misconfigured
from samestep.worker.run import Run
from samestep.worker.trainers import causal_lm, custom, dpo, kto, online, orpo, ppo, reward, sft

Driver = Callable[[Run], Any]

_DRIVERS: dict[str, Driver] = {
    "causal_lm": causal_lm.build,
    "dpo": dpo.build,
    "grpo": online.build_grpo,
    "kto": kto.build,
    "orpo": orpo.build,
    "rloo": online.build_rloo,
    "ppo": ppo.build,
    "reward": reward.build,
    "sft": sft.build,
}


def built_in(name: str) -> Driver:
    if name not in _DRIVERS:
        raise Misconfigured(f"unknown trainer {name!r} (valid: {', '.join(_DRIVERS)})")
    return _DRIVERS[name]


def prepare(run: Run) -> Any:
    """Whatever the driver returns, hooked up to the probe if it is a Trainer."""
    name = run.job.trainer
    trainer = (custom.load_driver(name) if ":" in name else built_in(name))(run)
    if hasattr(trainer, "add_callback"):
        accelerate_api.start_loss_scale_low(trainer.accelerator)
        trainer.add_callback(TrainerHooks(trainer, run.probe))
    return trainer
