"""A case, and the id that names it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from samestep.credentials import hide
from samestep.records.job import Command
from samestep.scenario.schema import Expectation
from samestep.scenario.settings import ABOUT, InId, Settings
from samestep.scenario.values import StackSetting

_DEFAULT = Settings()
_STARTING_OTHERS = ("env", "nohup", "time", "nice", "exec")
_IN_ID_ORDER = sorted(ABOUT.items(), key=lambda item: item[1].in_id)


@dataclass(frozen=True)
class Case:
    """One thing to test: its settings, its name, and what its scenario expects of it."""

    id: str
    settings: Settings
    scenario: str = ""
    #: None for a case that was made in Python.
    file: Path | None = None
    expectations: tuple[Expectation, ...] = ()
    #: Where `stack` is a matrix axis, its first value: cases on the others are compared with it.
    baseline: StackSetting | None = None
    #: Where a command starts: beside its scenario or test file.
    folder: Path = Path()
    #: A command to run as it is, in place of a trainer. Only its devices and its collectives are watched.
    unaltered: Command | None = None
    #: A search names the checks that hold the case against a base. With None, the case's settings decide.
    compares: tuple[str, ...] | None = None
    #: What a scenario file would be warned of, for a case that was made in Python.
    notes: tuple[str, ...] = ()

    @property
    def compares_numbers(self) -> bool:
        return self.compares is None or "parity" in self.compares


def trainer_label(trainer: str) -> str:
    return trainer.rpartition(":")[2]


def command_label(words: Sequence[str]) -> str:
    """The name of a command's script or module, or else of its program. A shell's line counts as its words."""
    words = [part for word in words for part in (word.split() if word.count(" ") > 1 else [word])]
    modules = (word for flag, word in itertools.pairwise(words) if flag in ("-m", "--module"))
    # Every package may have a main.py, so that is named by its folder.
    paths = (Path(word) for word in words if word.endswith((".py", ".sh")))
    scripts = (path.parent.name or path.stem if path.stem.strip("_") == "main" else path.stem for path in paths)
    programs = (Path(hide(word)).name for word in words if "=" not in word and not word.startswith("-"))
    program = next((name for name in programs if name not in _STARTING_OTHERS), Path(hide(words[0])).name)
    return next(scripts, None) or next(modules, None) or program


def mode_label(parallelism: str) -> str:
    return Path(parallelism).stem if "/" in parallelism else parallelism


def case_id(settings: Settings, varying: Collection[str] = ()) -> str:
    """Trainer, mode, and what differs from the defaults, so that an id outlasts additions to the matrix.

    Settings that are long to spell or do not change what is tested appear only if they are `varying`.
    """
    workload = (
        [command_label(settings.command)]
        if settings.command
        else [trainer_label(settings.trainer), mode_label(settings.parallelism)]
    )
    parts = [*workload, *variant_labels(settings, varying)]
    # What remains is safe in a file name and in a -k expression.
    return re.sub(r"[^\w.+-]+", "_", "-".join(parts))


def variant_labels(settings: Settings, varying: Collection[str] = ()) -> list[str]:
    return [
        hide(label)
        for name, about in _IN_ID_ORDER
        if (about.in_id == InId.ALWAYS or name in varying)
        and (value := getattr(settings, name)) != getattr(_DEFAULT, name)
        if (label := about.label.format(value) if isinstance(about.label, str) else about.label(settings))
    ]


def unaltered_case(command: Command, gpus: int, timeout: float | None, gpu_memory: str | None = None) -> Case:
    """The case that `samestep exec` runs. It has neither a scenario's limit on GPUs nor a default timeout."""
    settings = {"gpus": gpus, "timeout": timeout or math.inf, "checks": ("placement", "collectives")}
    return Case("command", _DEFAULT.model_copy(update={**settings, "gpu_memory": gpu_memory}), unaltered=command)
