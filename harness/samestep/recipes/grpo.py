"""TRL's group relative policy optimization."""

from __future__ import annotations

from typing import Any

from samestep.recipes import _online
from samestep.recipes.support.run import Run


def build(run: Run) -> Any:
    return _online.build(run, "GRPO")
