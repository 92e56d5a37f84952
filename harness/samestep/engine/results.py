"""What became of a case."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from samestep.records.finding import Finding

if TYPE_CHECKING:
    from samestep.scenario.case import Case

Status = Literal["passed", "failed", "xfailed", "xpassed", "skipped", "error"]


@dataclass(frozen=True)
class Curves:
    """A run's numbers, one per step."""

    loss: list[float]
    gradient_norm: list[float]


@dataclass(frozen=True)
class Comparison:
    """A case on its own stack, against the same on a base stack."""

    #: The base's version and the head's.
    changed_packages: dict[str, tuple[str | None, str | None]]
    #: By quantity: absolute for the loss, and otherwise relative. Empty if either side has no numbers.
    largest_gaps: dict[str, float]
    base_curves: Curves


@dataclass(frozen=True)
class CaseResult:
    case: Case
    status: Status
    findings: list[Finding] = field(default_factory=list)
    #: Why it was skipped, could not run, or met or missed an expectation.
    reason: str | None = None
    #: `virtual` or `cuda`; None if it never got that far.
    devices: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    #: Everything in the stack, where `versions` has the main libraries.
    packages: dict[str, str] = field(default_factory=dict)
    #: What a reader should know, such as a change of stack.
    notes: list[str] = field(default_factory=list)
    curves: Curves | None = None
    reference_curves: Curves | None = None
    comparison: Comparison | None = None
    #: For each rank, the device of each part of each model.
    modules: list[dict[str, dict[str, str]]] = field(default_factory=list)
    #: The folder with each rank's log.
    logs: Path | None = None
    #: The run was made by an earlier session; its checks were not.
    cached: bool = False
    seconds: float = 0.0
    #: It is an error because of its own settings, which only the stack could tell.
    is_misconfigured: bool = False

    @property
    def as_expected(self) -> bool:
        return self.status in ("passed", "xfailed", "skipped")


def exit_status(results: Sequence[CaseResult]) -> int:
    statuses = {result.status for result in results}
    return exit_status_for(statuses, is_misconfigured=any(result.is_misconfigured for result in results))


def exit_status_for(statuses: Set[str], *, is_misconfigured: bool) -> int:
    if statuses & {"failed", "xpassed"}:
        return 1
    if is_misconfigured:
        return 2
    if "error" in statuses:
        return 3
    return 0 if statuses - {"skipped"} else 2
