"""The built-in trainers. Each module here whose name has no leading underscore is the trainer of that name.

Its `build` takes a `Run`, and either returns a Trainer or trains and reports to the recorder by itself.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from samestep.records.job import BUILT_IN_TRAINERS, UserFunction
from samestep.worker.compat import accelerate_api
from samestep.worker.models import samplers
from samestep.worker.recorder.trainer_hooks import TrainerHooks
from samestep.worker.refusals import Misconfigured
from samestep.worker.run import Run
from samestep.worker.user_function import load_function

Driver = Callable[[Run], Any]

_DRIVERS: dict[str, Driver] = {name: importlib.import_module(f"{__name__}.{name}").build for name in BUILT_IN_TRAINERS}


def built_in(name: str) -> Driver:
    if name not in _DRIVERS:
        raise Misconfigured(f"unknown trainer {name!r} (valid: {', '.join(_DRIVERS)})")
    return _DRIVERS[name]


def prepare(run: Run) -> Any:
    """Call the workload's function and return its result, attached to the recorder if it is a Trainer."""
    workload = run.job.workload
    trainer = (load_function(workload) if isinstance(workload, UserFunction) else built_in(run.job.trainer))(run)
    if hasattr(trainer, "add_callback"):
        accelerate_api.start_loss_scale_low(trainer.accelerator)
        samplers.order_rows(trainer, run.job)
        trainer.add_callback(TrainerHooks(trainer, run.probe))
    return trainer
