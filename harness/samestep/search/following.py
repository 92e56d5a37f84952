"""What a search compares between stacks, which follows from the finding that it is after."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from samestep.scenario.case import Case
from samestep.scenario.vocabulary import USAGE_CHECKS

_LEAK = "memory:leak"


def usage_check_of(signature: str | None) -> str | None:
    """Return `memory` or `traffic` if the signature is that of a finding of theirs."""
    check = (signature or "").partition(":")[0]
    return check if check in USAGE_CHECKS else None


def following(cases: Sequence[Case], signature: str | None, *, numbers: bool = False) -> list[Case]:
    """Return the cases, each set to compare only what the search follows.

    Any other difference from the base would leave a release without a verdict, and would take runs of its own.
    """
    return [_following(case, signature, numbers) for case in cases]


def _following(case: Case, signature: str | None, numbers: bool) -> Case:
    check = usage_check_of(signature)
    if signature is None or check is None:
        named = () if signature else tuple(name for name in USAGE_CHECKS if name in case.settings.checks)
        return replace(case, compares=(("parity",) if numbers else ()) + named)
    # A release that has a wrong gradient still has a verdict on its memory, so the other checks are left out.
    is_leak = signature != "memory:" and signature.startswith("memory:") and _LEAK.startswith(signature)
    settings = case.settings.model_copy(update={"checks": (("memory",) if is_leak else ())})
    return replace(case, settings=settings, compares=() if is_leak else (check,))
