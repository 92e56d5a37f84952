"""Reading the end of what a command printed."""

from __future__ import annotations

import re
from pathlib import Path

from samestep.credentials import hide
from samestep.launch.supervisor import tail

_READ_LINES, _KEPT_LINES, _LINE_CHARACTERS = 2000, 80, 400
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
#: After a rank has failed, torchrun prints its own traceback and a block for each rank, which bury the script's error.
_TORCHRUNS_REPORT = re.compile(
    r"^(?P<cause>.* failed \(exitcode: .*\n)(?s:.*?)^Root Cause \(first observed(?s:.*?)^=+$", re.MULTILINE
)
_LEFT_OUT = "[torchrun's report on its ranks is left out]"
_RANK = re.compile(r"^\[rank\d+\]: ?")
#: Rules, a shell's trace, torch's warnings as a process ends, and what torchrun, deepspeed and accelerate say.
_NOT_THE_SCRIPTS = re.compile(
    r"^[=*\s-]*$|^\+|^\[W\d+ |torch/distributed/(run|elastic/\S+)\.py:\d+\]|\[(launch|runner)\.py:\d+:"
    rf"|^subprocess\.CalledProcessError|{re.escape(_LEFT_OUT)}"
)
_TRACEBACK = "Traceback (most recent call last)"


def ending(log: Path) -> str:
    """Return the last lines of a log, without colours. It is masked again, since a colour can split a secret."""
    text = _TORCHRUNS_REPORT.sub(rf"\g<cause>{_LEFT_OUT}", _ESCAPES.sub("", tail(log, _READ_LINES)))
    lines = hide(text).splitlines()[-_KEPT_LINES:]
    return "\n".join(line[:_LINE_CHARACTERS].rstrip() for line in lines).strip("\n")


def own_lines(output: str) -> list[str]:
    """Return what the script itself said, without the frames of tracebacks, and once however many ranks said it."""
    own, is_in_traceback = [], False
    for line in (_RANK.sub("", line) for line in output.splitlines()):
        is_in_traceback = line.startswith(_TRACEBACK) or (is_in_traceback and line.startswith(" "))
        if not is_in_traceback and not _NOT_THE_SCRIPTS.search(line):
            own.append(line)
    return list(dict.fromkeys(reversed(own)))[::-1]
