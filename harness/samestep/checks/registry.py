"""The checks by name, and running those that a case asks for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from samestep.checks import engagement, export, oracle, parity, placement, resume
from samestep.checks.run import Evidence, NotApplicable
from samestep.records.finding import Finding

#: `collectives` is not here: it is applied while the ranks run, because what it finds would make them hang.
_CHECKS: dict[str, Callable[[Evidence], Iterable[Finding]]] = {
    "placement": placement.check,
    "engagement": engagement.check,
    "parity": parity.check,
    "oracle": oracle.check,
    "resume": resume.check,
    "export": export.check,
}


def run_checks(names: Sequence[str], evidence: Evidence) -> tuple[list[Finding], list[str]]:
    """The findings, and a note for each check that does not apply."""
    if ending := evidence.run.ending:
        # A run that died fails even if the check that explains it is switched off.
        return [ending if ending.check in (*names, "timeout") else dataclasses.replace(ending, check="crash")], []
    findings: list[Finding] = []
    notes = []
    for name in (name for name in _CHECKS if name in names):
        try:
            findings += _CHECKS[name](evidence)
        except NotApplicable as reason:
            notes.append(f"{name} was not checked: {reason}")
    return findings, notes
