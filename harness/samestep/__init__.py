"""Multi-GPU regression tests without a GPU.

Stacks import this package too, and lack the controller's dependencies, so each public name is imported on first use.
A command's processes import it before pytest does, which would warn of that but for this mark: PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samestep.api import (
        Bisection,
        CannotRun,
        CaseResult,
        Finding,
        Options,
        Progress,
        SamestepError,
        Session,
        UsageError,
        bisect,
        compare,
        run,
    )

__all__ = [
    "Bisection",
    "CannotRun",
    "CaseResult",
    "Finding",
    "Options",
    "Progress",
    "SamestepError",
    "Session",
    "UsageError",
    "bisect",
    "compare",
    "run",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    return getattr(importlib.import_module("samestep.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
