"""From a run's failures to their culprits: is each new, which package brought it, and which release or commit."""

from __future__ import annotations

import datetime
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from samestep.engine.results import CaseResult
from samestep.errors import CannotRun, SamestepError
from samestep.progress import ignore
from samestep.records.finding import Finding
from samestep.scenario.case import Case
from samestep.search.bisect import Bisection, Bisector
from samestep.search.candidates import Line, commit_line, release_line
from samestep.search.following import following
from samestep.search.halving import find_boundary
from samestep.search.nightly_git import fork_point, git_source
from samestep.search.nightly_stacks import Side, Upgrade, dependency_upgrade, library_upgrade
from samestep.search.probe import Observation, Probe, Verdict, judge
from samestep.search.prober import Prober
from samestep.search.repository import Repository
from samestep.search.subjects import Subject
from samestep.stacks.provider import StackChoice
from samestep.stacks.stack import PackageChanges


@dataclass
class Search:
    """The bisect of one package."""

    line: Line
    repository: str | None
    #: The stack that holds the other packages still.
    stack: StackChoice
    probes: list[Probe] = field(default_factory=list)
    result: Bisection | None = None

    @property
    def ends(self) -> tuple[str, str]:
        """The closest good and bad candidates so far."""
        names = {"good": self.line.candidates[0].name, "bad": self.line.candidates[-1].name}
        names.update((probe.verdict, probe.version) for probe in self.probes)
        return names["good"], names["bad"]


@dataclass
class Failure:
    """One distinct finding, and what is known of its cause.

    A search fills it in, so an unfinished one leaves a part.
    """

    finding: Finding
    results: list[CaseResult]
    #: Whether the base is free of the finding. None until the base has given a verdict.
    is_new: bool | None = None
    #: The case that the search follows.
    case: Case | None = None
    suspects: PackageChanges = field(default_factory=dict)
    search: Search | None = None
    #: Why there is no culprit.
    obstacle: str | None = "the search did not finish"

    @property
    def is_change_of_numbers(self) -> bool:
        """The finding shows only in a comparison of two stacks."""
        return self.finding.is_change


def distinct_failures(results: Sequence[CaseResult]) -> list[Failure]:
    """Group results by finding. Failures of the most cases come first, to be searched while there is time."""
    failures: dict[object, Failure] = {}
    for result in results:
        if result.status == "failed":
            expected = {expectation.check for expectation in result.case.expectations}
            findings = [finding for finding in result.findings if not finding.is_fixed] or result.findings
            finding = next((found for found in findings if found.check not in expected), findings[0])
            failures.setdefault((finding.signature, finding.location), Failure(finding, [])).results.append(result)
    return sorted(failures.values(), key=lambda failure: -len(failure.results))


class _OutOfTime(Exception):
    pass


def _check_time(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise _OutOfTime


@dataclass(frozen=True)
class _SubjectWithDeadline:
    """A subject that starts no probe after a deadline."""

    subject: Subject
    deadline: float

    @property
    def own_date(self) -> datetime.date | None:
        return self.subject.own_date

    def identity(self) -> str | None:
        return self.subject.identity()

    def observe(self, stack: StackChoice, only: str | None = None, base: StackChoice | None = None) -> Observation:
        _check_time(self.deadline)
        return self.subject.observe(stack, only, base)


@dataclass(frozen=True)
class Investigator:
    """Traces each failure of the head stack to a package, and then to a release or commit of that package."""

    subject_for: Callable[[Case], Subject]
    base: StackChoice
    head: StackChoice
    #: The time, on the monotonic clock, after which no probe starts.
    deadline: float
    listener: Callable[[Probe], None]

    def investigate(self, failure: Failure) -> None:
        """Search for a failure's cause. If the search goes wrong, its reason is noted in the failure, not raised."""
        try:
            self._investigate(failure)
        except _OutOfTime:
            failure.obstacle = "the time budget ran out"
        except (SamestepError, OSError) as error:
            failure.obstacle = str(error)
        else:
            failure.obstacle = None

    def _investigate(self, failure: Failure) -> None:
        if self.base == self.head:
            raise CannotRun("the stack under test is the base, so no package can be to blame")
        upgrade = library_upgrade(*self._sides(failure))
        low, high, seen = self._bisect_upgrade(failure, upgrade, first=-1)
        if high == 0:
            upgrade = dependency_upgrade(upgrade.good, Side(upgrade.stage(0), seen), upgrade.held)
            if not upgrade.moving:
                raise CannotRun("the base has the same packages and passes, so the failure may not be repeatable")
            low, high, _ = self._bisect_upgrade(failure, upgrade, first=0)
        suspects = upgrade.moving[max(low, 0) : high]
        failure.suspects = {name: (upgrade.good.version(name), upgrade.bad.version(name)) for name in suspects}
        problems = []
        for name in suspects:  # several, if the stages between them gave no verdict
            try:
                return self._bisect(failure, name, upgrade, upgrade.stage(high))
            except SamestepError as error:
                failure.search = None
                problems.append(f"{name} could not be bisected: {error}")
        raise CannotRun("\n".join(problems))

    def _sides(self, failure: Failure) -> tuple[Side, Side]:
        """Find a case that fails on the head alone, and return the base and the head as that case installs them."""
        probes = []
        for result in failure.results:
            failure.case, own = result.case, result.case.settings.stack
            probes.append(self._probe(failure, f"{result.case.id} on the base", self.base))
            if probes[-1].verdict == "good":
                failure.is_new = True
                base, head = (choice.over(own.packages, own.as_of) for choice in (self.base, self.head))
                return Side(base, probes[-1].packages), Side(head, result.packages)
        if unknown := next((probe for probe in probes if probe.verdict == "unknown"), None):
            raise CannotRun(f"the base gives no verdict: {unknown.story}")
        failure.is_new = False
        raise CannotRun("the base fails in the same way")

    def _bisect_upgrade(self, failure: Failure, upgrade: Upgrade, first: int) -> tuple[int, int, dict[str, str]]:
        """Return the last good stage of an upgrade, the first bad one, and the bad one's packages.

        Stage `first` stands for the good side, which has run already.
        """
        top = len(upgrade.moving)
        packages = {top: upgrade.bad.packages}

        def test(index: int, _: int) -> Verdict:
            moved = first + index
            label = ", ".join(upgrade.moving[:moved]) or "dependencies"
            probe = self._probe(failure, f"the base with the head's {label}", upgrade.stage(moved))
            packages[moved] = probe.packages
            return probe.verdict

        low, high = (first + index for index in find_boundary(top - first + 1, test))
        return low, high, packages[high]

    def _bisect(self, failure: Failure, name: str, upgrade: Upgrade, stack: StackChoice) -> None:
        _check_time(self.deadline)  # before a clone
        line, repository = _line(name, upgrade.good, upgrade.bad)
        search = failure.search = Search(line, repository, stack)

        def record(probe: Probe, _: int) -> None:
            search.probes.append(probe)
            self.listener(probe)

        prober = Prober(self._subject(failure), line, stack, ignore, resume=False)
        signature, numbers = failure.finding.signature, failure.is_change_of_numbers
        search.result = Bisector(prober, record, signature=signature, numbers=numbers, whole=True).run()

    def _probe(self, failure: Failure, label: str, stack: StackChoice) -> Probe:
        base = self.base if failure.is_change_of_numbers and stack != self.base else None
        probe = judge(label, self._subject(failure).observe(stack, base=base), failure.finding.signature, whole=True)
        self.listener(probe)
        return probe

    def _subject(self, failure: Failure) -> Subject:
        assert failure.case
        (case,) = following([failure.case], failure.finding.signature, numbers=failure.is_change_of_numbers)
        return _SubjectWithDeadline(self.subject_for(case), self.deadline)


def _line(name: str, good: Side, bad: Side) -> tuple[Line, str | None]:
    """The releases or commits between a package's two states, and the repository of the commits."""
    old, new = good.version(name), bad.version(name)
    if old is None or new is None:
        raise CannotRun("the base does not have it")
    start, end = (git_source(side.pin(name) or "") for side in (good, bad))
    if end is None:
        return release_line(name, old, new), None
    repository = Repository(end.address)
    first = start.revision if start else fork_point(repository, end.revision, old)
    return commit_line(name, repository, first, end.revision), end.address
