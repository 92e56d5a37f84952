"""The files outside the stack that a run read. A stored run is stale once one of them changes."""

from __future__ import annotations

import os
import sys
import sysconfig
from typing import Any

import samestep
from samestep.records.job import Job, RunFolder
from samestep.records.source import file_state

_NOT_INPUTS = ("/proc/", "/sys/", "/dev/")


def watch_opened_files() -> set[str]:
    opened: set[str] = set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str) and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            opened.add(arguments[0])

    sys.addaudithook(note)
    return opened


def outside_the_stack(opened: set[str], job: Job, folder: RunFolder) -> dict[str, str]:
    # Read from the namespace: lazy modules answer any attribute by importing.
    modules = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    installed = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    skipped = (*_NOT_INPUTS, *(f"{place}/" for place in (*installed, *samestep.__path__, folder.path)))
    # Native code opens files unseen, so those that the settings name count as read.
    named = [path for path in _paths_in([job.params, job.trainer_args]) if not path.startswith(_NOT_INPUTS)]
    # A new file in one of these folders could shadow a module.
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)[1:]
    return {
        path: file_state(path)
        for path in {*opened, *modules, *search_path, *named}
        if isinstance(path, str) and path.startswith("/") and not path.startswith(skipped) and not path.endswith(".pyc")
    }


def _paths_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [path for item in (value.values() if isinstance(value, dict) else value) for path in _paths_in(item)]
    return [value] if isinstance(value, str) and value.startswith("/") and os.path.isfile(value) else []  # noqa: PTH113 - text may be too long for pathlib
