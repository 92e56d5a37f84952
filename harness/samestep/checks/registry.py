"""Applying the checks that a case asks for."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from samestep.checks.basis import USUAL, Basis
from samestep.checks.run import Evidence, NoSubject, NotApplicable, NothingToCompare
from samestep.credentials import hide
from samestep.progress import Progress
from samestep.records.finding import Finding
from samestep.scenario.vocabulary import CHECKS, OCCASIONAL_CHECKS

#: A name without its module, or a module without its `check`, is an error here, at import.
_CHECKS: dict[str, Callable[[Evidence], Iterable[Finding]]] = {
    name: importlib.import_module(f"samestep.checks.{name}").check for name in CHECKS
}
#: These only read the first run, so nobody waits for them.
_INSTANT = ("placement", "engagement", "collectives", "data", "rollouts", "files")


@dataclass
class Verdicts:
    """What the checks of one case found, which of them applied, and why the others did not."""

    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: dict[str, NotApplicable] = field(default_factory=dict)


def phases(names: Sequence[str]) -> tuple[str, ...]:
    """Return those of the checks that may make further runs, in their order."""
    return tuple(name for name in _CHECKS if name in names and name not in _INSTANT)


def bases_of(checked: Sequence[str], evidence: Evidence) -> dict[str, list[Basis]]:
    """Return what each check held the run to."""
    return {name: evidence.bases.get(name) or ([Basis(USUAL[name])] if name in USUAL else []) for name in checked}


def run_checks(names: Sequence[str], evidence: Evidence) -> Verdicts:
    verdicts, wanted = Verdicts(), [name for name in _CHECKS if name in names]
    # What a run without values runs into says nothing about the script.
    if (failure := evidence.run.failure) and not evidence.run.job.is_hollow:
        verdicts.findings = [failure := _labelled(failure, names, evidence)]
        if evidence.run.outcome.has_compared_steps:
            return _after_late_failure(wanted, evidence, verdicts)
        verdicts.checked = [name for name in wanted if name == failure.check]
        unasked = () if evidence.settings.names_its_checks else OCCASIONAL_CHECKS
        verdicts.not_checked = {
            name: NothingToCompare("the run ended early") for name in wanted if name not in (failure.check, *unasked)
        }
        return verdicts
    return _applied(wanted, evidence, verdicts)


def _labelled(failure: Finding, names: Sequence[str], evidence: Evidence) -> Finding:
    """A run that died fails even if the check that explains it is switched off."""
    about_saving = next((name for name in ("export", "resume") if name in names), None)
    if failure.check == "crash" and evidence.run.outcome.was_saving and about_saving:
        return dataclasses.replace(failure, check=about_saving, message=f"while saving: {failure.message}")
    return failure if failure.check in (*names, "timeout") else dataclasses.replace(failure, check="crash")


def _after_late_failure(wanted: list[str], evidence: Evidence, verdicts: Verdicts) -> Verdicts:
    """The first steps are whole, and what the checks find may be the cause of its failure."""
    failure, verdicts = verdicts.findings[0], _applied(wanted, evidence, verdicts)
    causes = [finding for finding in verdicts.findings if finding.check == "files"]
    # A rank that fails leaves its peers waiting, which is no further fault.
    others = [
        each
        for each in verdicts.findings[1:]
        if each.check not in ("files", "collectives") and each.signature != failure.signature
    ]
    return dataclasses.replace(verdicts, findings=[*causes, failure, *others])


def _applied(wanted: list[str], evidence: Evidence, verdicts: Verdicts) -> Verdicts:
    evidence.findings, has_told = verdicts.findings, False
    for position, name in enumerate(wanted):
        if name not in _INSTANT and not evidence.run.job.rehearsal.is_short:
            if verdicts.findings and not has_told:  # further runs can take minutes, and may be interrupted
                evidence.tell(f"found so far: {hide(verdicts.findings[0].headline)}")
                has_told = True
            evidence.notify(Progress("phase", name, phases(wanted[position + 1 :])))
        try:
            verdicts.findings += _CHECKS[name](evidence)
            verdicts.checked.append(name)
        except NoSubject as reason:
            verdicts.not_checked |= {name: reason} if evidence.settings.names_its_checks else {}
        except NotApplicable as reason:
            verdicts.not_checked[name] = reason
    return verdicts
