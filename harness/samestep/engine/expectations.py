"""Judging findings against what a scenario expects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from samestep.engine.results import Status
from samestep.records.finding import Finding
from samestep.scenario.schema import Expectation


def judge(
    findings: Sequence[Finding], expectations: Sequence[Expectation], versions: Mapping[str, str]
) -> tuple[Status, str | None]:
    """The case's status, with its reason where an expectation decided it."""
    due = [expectation for expectation in expectations if _covers(expectation, versions)]
    if not due:
        return ("passed" if all(finding.is_fixed for finding in findings) else "failed"), None
    missed = [expectation for expectation in due if not any(_shows(expectation, finding) for finding in findings)]
    if missed:
        wanted = "; ".join(map(_describe, missed))
        return ("failed", f"expected instead {wanted}") if findings else ("xpassed", f"expected {wanted}")
    if {finding.check for finding in findings if not finding.is_fixed} - {expectation.check for expectation in due}:
        return "failed", f"expected only {'; '.join(map(_describe, due))}"
    return "xfailed", "; ".join(expectation.reason for expectation in due)


def _covers(expectation: Expectation, versions: Mapping[str, str]) -> bool:
    for requirement in map(Requirement, expectation.versions):
        version = versions.get(canonicalize_name(requirement.name))
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            return False
    return True


def _shows(expectation: Expectation, finding: Finding) -> bool:
    if expectation.signature and not f"{finding.signature} ".startswith(f"{expectation.signature} "):
        return False
    return finding.check == expectation.check and expectation.match in f"{finding.message} {finding.location or ''}"


def _describe(expectation: Expectation) -> str:
    text = f" with {expectation.match!r}" if expectation.match else ""
    return f"a finding of {expectation.signature or expectation.check}{text} ({expectation.reason})"
