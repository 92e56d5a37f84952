"""`collectives`: the ranks entered the same collectives in the same order, and none left the others waiting."""

from __future__ import annotations

from samestep.checks.run import Evidence, NothingToCompare
from samestep.records.finding import Finding


def check(evidence: Evidence) -> list[Finding]:
    """The supervisor compares the ranks' journals while they run, since what it finds would make them hang."""
    if len(evidence.run.recordings) == 1:
        raise NothingToCompare("one process has no peer to disagree with")
    return [finding for finding in evidence.run.outcome.findings if finding.check == "collectives"]
