"""TRL's REINFORCE leave-one-out."""

from __future__ import annotations

from typing import Any

from samestep.recipes import _online, ppo
from samestep.recipes.support.run import Run
from samestep.worker.compat import trl_api


def build(run: Run) -> Any:
    if not trl_api.takes_reward_functions(trl_api.trainer_classes("RLOO")[0]):
        return ppo.build_looping(run, "RLOO", rloo_k=_online.GENERATIONS)
    return _online.build(run, "RLOO")
