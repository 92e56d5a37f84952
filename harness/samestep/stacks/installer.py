"""Calling uv, and telling its failures apart."""

from __future__ import annotations

import os
import re
import subprocess
import sys

import uv

from samestep.credentials import hide, reveal
from samestep.errors import CannotRun
from samestep.host.cache import cache_folder
from samestep.host.process import KeptProcess
from samestep.progress import Activity, Notify, Progress
from samestep.stacks.index import Sources

_NO_WHEEL = re.compile(r"no wheels with a matching platform tag|wheel for the current platform")
_UNFIT = re.compile(r"No solution found when resolving dependencies:?|(?=Failed to build `)")
#: The first words of the lines with which uv reports its progress.
_ACTIVITIES: dict[str, Activity] = {
    "Resolved": "detail",
    "Downloading": "downloading",
    "Building": "detail",
    "Installed": "detail",
}


class BuildFailed(CannotRun):
    """uv could not resolve or install a recipe."""


class Unfit(BuildFailed):
    """The requirements are at fault, and not the network or the disk."""

    def __init__(self, message: str, explanation: str) -> None:
        super().__init__(message)
        #: All that uv said of it, on one line.
        self.explanation = explanation


class NoBuildHere(Unfit):
    """A package of the recipe is published for Linux, but not for this system. Cases that need it are skipped."""


def run_uv(arguments: list[str], sources: Sources, description: str, notify: Notify) -> str:
    # DeepSpeed would otherwise compile its kernels at installation wherever it finds a compiler setting.
    environment = {**os.environ, **sources.uv_environment(), "DS_BUILD_OPS": "0", "NO_COLOR": "1"}
    output: list[str] = []
    process = KeptProcess(
        [uv.find_uv_bin(), *map(reveal, arguments)],
        environment,
        cwd=cache_folder("stacks"),  # away from the settings of whatever project the user is in
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        for line in (hide(raw.decode(errors="replace")) for raw in process.popen.stdout or ()):
            if activity := _ACTIVITIES.get(line.strip().partition(" ")[0]):
                notify(Progress(activity, f"  {line.strip()}"))
            elif not line.startswith("warning:"):
                output.append(line)
    finally:
        process.stop()
    if not process.status():
        return "".join(output)
    message = f"cannot build {description}:\n{''.join(output[-25:]).rstrip()}"
    said = " ".join(re.sub(r"[\u2500-\u25ff\u00d7]|\bcause:", " ", "".join(output)).split())
    if unfit := _UNFIT.search(said):
        is_unavailable = sys.platform != "linux" and _NO_WHEEL.search(said)
        raise (NoBuildHere if is_unavailable else Unfit)(message, said[unfit.end() :].strip())
    raise BuildFailed(message)
