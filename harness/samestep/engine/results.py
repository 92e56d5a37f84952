"""What became of a case."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import FiniteFloat

from samestep.checks.basis import Basis
from samestep.checks.defaults import ConfigChanges
from samestep.checks.run import Curves, Number
from samestep.checks.usage import MeasuredUsage, Usage
from samestep.engine.stretches import Stretch
from samestep.records.finding import Finding
from samestep.records.fit import Fit
from samestep.scenario.case import Case
from samestep.stacks.stack import PackageChanges

Status = Literal["passed", "failed", "xfailed", "xpassed", "skipped", "inconclusive", "error"]


@dataclass(frozen=True)
class Comparison:
    """A case on its own stack, against the same on a base stack."""

    #: The base's version and the head's.
    changed_packages: PackageChanges = field(default_factory=dict)
    #: By quantity: absolute for the loss, and otherwise relative. Empty if either side has no numbers.
    largest_gaps: dict[str, Number] = field(default_factory=dict)
    base_curves: Curves | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """The verdict on one case, with what it rests on. Reports store each field under its name, and read it back."""

    status: Status
    findings: list[Finding] = field(default_factory=list)
    #: Why the case was skipped, could not run, is inconclusive, or met or missed an expectation.
    reason: str | None = None
    #: The case is an error because of its own settings, which only the stack could tell.
    misconfigured: bool = False
    #: `virtual` or `cuda`, or None if the case never got that far.
    devices: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    #: What a reader might act on, such as a change of stack, and what only explains the verdict.
    notes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    #: The checks that applied, and the reason for each that was asked for and did not.
    checked: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    #: What each check that applied held the run to.
    compared_with: dict[str, list[Basis]] = field(default_factory=dict)
    #: What samestep altered in the run, one sentence each.
    changed: list[str] = field(default_factory=list)
    #: The events that the run went through.
    reached: list[str] = field(default_factory=list)
    #: Of a checked command: what its ranks did, and the end of what it printed.
    timeline: list[Stretch] = field(default_factory=list)
    output: str = ""
    #: The mechanism that confined a checked command.
    sandbox: str | None = None
    curves: Curves | None = None
    reference_curves: Curves | None = None
    comparison: Comparison | None = None
    #: For each rank, the device of each part of each model.
    modules: list[dict[str, dict[str, str]]] = field(default_factory=list)
    #: The memory and the collectives of each rank. Only a comparison of stacks has measuring runs.
    usage: Usage = field(default_factory=Usage)
    measured_usage: MeasuredUsage | None = None
    fit: Fit | None = None
    #: The folder with each rank's log.
    logs: Path | None = None
    #: The run was made by an earlier session; its checks were not.
    cached: bool = False
    seconds: FiniteFloat = 0.0

    @property
    def as_expected(self) -> bool:
        return self.status in ("passed", "xfailed", "skipped")

    def stored_fields(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(Result)}


@dataclass(frozen=True)
class CaseResult(Result):
    """A result with its case, and with what only the process that ran the case needs."""

    case: Case
    _: KW_ONLY
    #: Everything in the stack, where `versions` has the main libraries.
    packages: dict[str, str] = field(default_factory=dict)
    #: The checks without which the case cannot pass.
    needed: list[str] = field(default_factory=list)
    #: Why the run could not go on, if that is no finding.
    obstacle: str | None = None
    #: Of an unaltered command: its exit status unless it was stopped, what made it fail, and the Pythons that it ran.
    exit_status: int | None = None
    crash: Finding | None = None
    interpreters: list[str] = field(default_factory=list)
    config_changes: ConfigChanges | None = None

    def compared(self, findings: list[Finding], notes: list[str], comparison: Comparison, against: str) -> CaseResult:
        """This result with that of a comparison between stacks or devices, which is a parity check of its own."""
        result = replace(self, findings=[*findings, *self.findings], notes=[*self.notes, *notes], comparison=comparison)
        if comparison.largest_gaps:
            result = result.also_held_to(["parity"], against)
        if not comparison.largest_gaps or "parity" in self.checked:
            return result
        others = {name: why for name, why in self.not_checked.items() if name != "parity"}
        stale = not_checked_note("parity", self.not_checked.get("parity", ""))
        notes = [note for note in result.notes if note != stale]
        return replace(result, checked=[*self.checked, "parity"], not_checked=others, notes=notes)

    def also_held_to(self, checks: Sequence[str], against: str) -> CaseResult:
        further = {name: [*self.compared_with.get(name, ()), Basis(against)] for name in checks}
        return replace(self, compared_with=self.compared_with | further)


def not_checked_note(check: str, reason: str) -> str:
    return f"{check} was not checked: {reason}"


def exit_status(results: Sequence[CaseResult]) -> int:
    statuses = {result.status for result in results}
    return exit_status_for(statuses, misconfigured=any(result.misconfigured for result in results))


def exit_status_for(statuses: Set[str], *, misconfigured: bool) -> int:
    if statuses & {"failed", "xpassed"}:
        return 1
    if misconfigured:
        return 2
    if statuses & {"error", "inconclusive"}:
        return 3
    return 0 if statuses - {"skipped"} else 2
