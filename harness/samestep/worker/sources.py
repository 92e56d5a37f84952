"""The files outside the stack that a run read. A stored run is stale once one of them changes."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterable
from typing import Any

import samestep
from samestep.records.job import RunFolder
from samestep.records.script import Script
from samestep.records.source import file_state

_NOT_INPUTS = ("/proc/", "/sys/", "/dev/")

#: The modules that have been looked at, and the files of those that lie outside the stack.
_known_modules: set[str] = set()
_module_files: set[str] = set()


def watch_opened_files() -> set[str]:
    opened: set[str] = set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str) and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            opened.add(arguments[0])

    sys.addaudithook(note)
    return opened


def note_modules() -> list[object]:
    """Look at the new modules and return them. The fork server does so, or each rank would copy a page for each."""
    new = {name: sys.modules.get(name) for name in sys.modules.keys() - _known_modules}
    _known_modules.update(new)
    # Read from the namespace: lazy modules answer any attribute by importing.
    _module_files.update(_inputs(getattr(module, "__dict__", {}).get("__file__") for module in new.values()))
    return list(new.values())


def outside_the_stack(opened: set[str], job: Script, folder: RunFolder) -> dict[str, str]:
    note_modules()
    # Native code opens files unseen, so those that the settings name count as read.
    named = [path for path in _paths_in([job.params, job.trainer_args]) if not path.startswith(_NOT_INPUTS)]
    # A new file in one of these folders could shadow a module.
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)[1:]
    paths = _inputs({*opened, *_module_files, *search_path, *named})
    return {path: file_state(path) for path in paths if not path.startswith(f"{folder.path}/")}


def _inputs(paths: Iterable[object]) -> list[str]:
    installed = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    skipped = (*_NOT_INPUTS, *(f"{place}/" for place in (*installed, *samestep.__path__)))
    return [
        path
        for path in paths
        if isinstance(path, str) and path.startswith("/") and not path.startswith(skipped) and not path.endswith(".pyc")
    ]


def _paths_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [path for item in (value.values() if isinstance(value, dict) else value) for path in _paths_in(item)]
    return [value] if isinstance(value, str) and value.startswith("/") and os.path.isfile(value) else []  # noqa: PTH113 - text may be too long for pathlib
