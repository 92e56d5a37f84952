"""Deciding whether a case without findings has been looked at enough to pass."""

from __future__ import annotations

from collections.abc import Collection

from samestep.engine.results import CaseResult
from samestep.scenario.settings import Settings


def needed_checks(settings: Settings, refused: Collection[str]) -> list[str]:
    """Return the checks without which a case cannot pass. Those that are `refused` had something to look at."""
    if not settings.command:
        return [name for name in ("parity", "rollouts") if name in refused]
    by_default = ["parity", *(["resume"] if settings.resume else []), *({"rollouts"} & {*refused})]
    by_default += ["fit"] if settings.gpu_memory else []
    return list(settings.checks) if settings.names_its_checks else by_default


def why_inconclusive(result: CaseResult) -> str | None:
    """Say what the case's verdict needs and lacks, and what would decide it."""
    settings = result.case.settings
    lacking = [name for name in result.needed if name in result.not_checked]
    reasons = [f"{name} was not checked: {result.not_checked[name]}" for name in lacking]
    if result.obstacle and not settings.names_its_checks:
        reasons.append(f"the run could not be rehearsed to its end: {result.obstacle}")
        lacking.append("exit")
    if lacking and result.checked:
        others = ",".join(result.checked)
        reasons.append(f"to accept that, give {f'--checks {others}' if settings.command else f'`checks: [{others}]`'}")
    return "; ".join(reasons) or None
