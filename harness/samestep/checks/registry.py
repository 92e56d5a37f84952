"""The checks by name, and running those that a case asks for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from samestep.checks import engagement, parity, placement
from samestep.checks.run import Evidence
from samestep.records.finding import Finding

#: `collectives` is not here: it is applied while the ranks run, because what it finds would make them hang.
_CHECKS: dict[str, Callable[[Evidence], Iterable[Finding]]] = {
    "placement": placement.check,
    "engagement": engagement.check,
    "parity": parity.check,
}


def run_checks(names: Sequence[str], evidence: Evidence) -> list[Finding]:
    ending = evidence.run.ending
    if ending is None:
        return [finding for name, check in _CHECKS.items() if name in names for finding in check(evidence)]
    # A run that died fails even if the check that explains it is switched off.
    return [ending if ending.check in (*names, "timeout") else dataclasses.replace(ending, check="crash")]
