"""What the controller tells the process that enters a sandbox."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

#: Namespaces give a command its own view of everything. Landlock and Seatbelt only deny, and are the fallback.
Mechanism = Literal["namespaces", "landlock", "seatbelt"]
#: The names in /dev through which programs reach GPUs and their interconnect.
GPU_DEVICES = ("nvidia*", "dri", "kfd", "dxg", "gdrdrv", "infiniband")
#: The devices that any program may expect. Disks are not among them.
PLAIN_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")


@dataclass(frozen=True)
class Plan:
    """One sandbox. Without a mechanism, the command only starts in a copy of its folders."""

    mechanism: Mechanism | None
    #: A folder that is removed after the run.
    scratch: str
    #: The folders in which writes are real.
    writable: list[str] = field(default_factory=list)
    #: The paths at which the command is expected to write, without links. The first is its working directory.
    places: list[str] = field(default_factory=list)
    #: The addresses of each host that the command may reach.
    hosts: dict[str, list[str]] = field(default_factory=dict)
    #: By absolute path, the local file or folder that is shown there.
    mapped: dict[str, str] = field(default_factory=dict)

    @property
    def files(self) -> Path:
        """The tree that takes the command's writes. It repeats real paths."""
        return Path(self.scratch, "files")


@dataclass(frozen=True)
class Program:
    """The command, as it is started inside the sandbox."""

    words: list[str]
    folder: str
    environment: dict[str, str]


def devices() -> list[Path]:
    return [path for pattern in (*PLAIN_DEVICES, *GPU_DEVICES) for path in Path("/dev").glob(pattern)]
