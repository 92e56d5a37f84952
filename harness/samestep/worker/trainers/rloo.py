"""TRL's REINFORCE leave-one-out."""

from __future__ import annotations

from typing import Any

from samestep.worker.compat import trl_api
from samestep.worker.run import Run
from samestep.worker.trainers import _online, ppo


def build(run: Run) -> Any:
    if not trl_api.takes_reward_functions(trl_api.trainer_classes("RLOO")[0]):
        return ppo.build_looping(run, "RLOO", rloo_k=_online.GENERATIONS)
    return _online.build(run, "RLOO")
