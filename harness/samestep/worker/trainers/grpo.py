"""TRL's group relative policy optimization."""

from __future__ import annotations

from typing import Any

from samestep.worker.run import Run
from samestep.worker.trainers import _online


def build(run: Run) -> Any:
    return _online.build(run, "GRPO")
