"""What the supervisor and a pytest process of a command say to each other, so that a fault fails only its own test.

The pytest process sends the event `testing`, and marks the processes that it starts with `SUITE_VARIABLE`. When a test
has ended, it creates its question file. The supervisor appends any remarks to its remarks file, and then removes the
question.
"""

from __future__ import annotations

import signal
from dataclasses import dataclass
from pathlib import Path

from samestep.records.finding import Finding
from samestep.records.job import RunFolder

#: Holds the id of the pytest process whose tests, directly or not, started this process.
SUITE_VARIABLE = "SAMESTEP_SUITE"
#: Makes a pytest process read its remarks in the middle of a test. It does no harm to one without the handler.
INTERRUPT = signal.SIGCONT


@dataclass(frozen=True)
class Remark:
    """A finding in the processes that a test started."""

    finding: Finding
    #: Otherwise the finding only explains a test that has failed by itself, since a test may expect an error.
    fails_test: bool = False
    #: The text of an error that may have been caught. It explains only a failure that quotes it.
    quote: str = ""


def question_file(folder: RunFolder, pid: int) -> Path:
    return folder.scratch / f"{pid}.question"


def remarks_file(folder: RunFolder, pid: int) -> Path:
    return folder.scratch / f"{pid}.remarks"
