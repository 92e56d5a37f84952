"""Finding where one finding comes or goes."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from samestep.checks.compare.stacks import FIXED
from samestep.errors import CannotRun, UsageError
from samestep.records.finding import Finding
from samestep.scenario.vocabulary import USAGE_CHECKS
from samestep.search.candidates import Candidate, Line, pinned
from samestep.search.halving import find_boundary
from samestep.search.probe import Observation, Probe, Verdict, is_followed, judge
from samestep.search.prober import Listener, Prober
from samestep.stacks.stack import LIBRARIES, PackageChanges, package_changes


@dataclass(frozen=True)
class Boundary:
    """The closest good and bad probes that a search reached."""

    good: Probe
    bad: Probe
    #: The candidates between the two, none of which gave a verdict.
    unknown: list[str]


@dataclass(frozen=True)
class Bisection:
    """What a bisect found. Its `boundary` holds the last good probe and the first bad one."""

    line: Line
    boundary: Boundary
    #: Every probe, in the order in which they were made.
    probes: list[Probe]
    #: The packages that differ, from the older side of the boundary to the newer.
    changes: PackageChanges
    #: After a search over days, the changed packages to blame: one, unless they could not be installed apart.
    blamed: list[str] = field(default_factory=list)


class Bisector:
    """Bisects a line of candidates, from its good end to its bad one, following one finding."""

    def __init__(
        self,
        prober: Prober,
        listener: Listener,
        *,
        signature: str | None,
        numbers: bool,
        whole: bool = False,
        needs_base: bool = False,
    ) -> None:
        """`signature` is a prefix, unless it is said to be `whole`."""
        self._prober = prober
        self._listener = listener
        self._signature = signature
        #: Without a prefix from the user, the whole signature of a finding at the bad end is followed.
        self._is_whole = whole or signature is None
        self._line = prober.line
        #: With `numbers` or `needs_base`, every probe is compared with the good end.
        self._base = self._line.candidates[0] if numbers or needs_base else None
        self._numbers = numbers
        self._case: str | None = None
        #: Set if the numbers moved because the end that was called good is the wrong one.
        self._fixed: Finding | None = None
        self._probes: list[Probe] = []

    def run(self) -> Bisection:
        candidates = self._line.candidates
        if len(candidates) < 2:
            raise UsageError(f"--good and --bad are the same {self._line.unit}")
        boundary = self._search(candidates, *self._verify_ends(), self._probes)
        older, newer = (boundary.bad, boundary.good) if self._line.is_backwards else (boundary.good, boundary.bad)
        result = Bisection(self._line, boundary, self._probes, package_changes(older.packages, newer.packages))
        if self._line.unit == "day":
            result = dataclasses.replace(result, blamed=self._blame(older, newer, result.changes))
        self._prober.finish()
        if self._fixed is None:
            return result
        line = dataclasses.replace(self._line, candidates=candidates[::-1], is_backwards=not self._line.is_backwards)
        turned = Boundary(self._as_told(boundary.bad), self._as_told(boundary.good), boundary.unknown[::-1])
        return dataclasses.replace(result, line=line, boundary=turned, probes=list(map(self._as_told, self._probes)))

    def _as_told(self, probe: Probe) -> Probe:
        """A probe is bad if it differs from the good end, unless that end has turned out to be the wrong one."""
        if self._fixed is None or probe.verdict == "unknown":
            return probe
        if probe.verdict == "bad":
            return dataclasses.replace(probe, verdict="good", finding=None)
        finding = dataclasses.replace(self._fixed, message=self._fixed.message.removesuffix(FIXED))  # this one has it
        return dataclasses.replace(probe, verdict="bad", finding=finding, case=self._case)

    def _verify_ends(self) -> tuple[Probe, Probe]:
        """Probe both ends, and choose a finding of the bad end to follow, in a case that is clean at the good end."""
        first, last = self._line.candidates[0], self._line.candidates[-1]
        at_good, at_bad = self._prober.observe(first), self._prober.observe(last, base=self._base)
        # Numbers can be compared with those of an end that has findings of its own.
        clean = [case for case, findings in at_good.findings.items() if self._base or not findings]
        differing = {case: at_bad.findings[case] for case in clean if at_bad.findings.get(case)}
        if self._base:
            differing = {
                case: [f for f in found if self._is_compared(f) and (f.is_change or not at_good.findings[case])]
                for case, found in differing.items()
            }
        followed = next(
            (
                (case, f)
                for case, found in differing.items()
                for f in found
                if not self._signature or is_followed(f, self._signature, whole=self._is_whole)
            ),
            None,
        )
        if followed is None:
            self._prober.finish()
            raise self._why_no_search(self._judge(first, at_good), self._judge(last, at_bad))
        self._case, self._signature = followed[0], self._signature or followed[1].signature
        self._fixed = followed[1] if followed[1].is_fixed else None
        others = tuple(at_good.findings[self._case][:1])
        ends = (
            Probe(first.name, "good", packages=at_good.packages, devices=at_good.devices, others=others),
            self._judge(last, dataclasses.replace(at_bad, findings={self._case: differing[self._case]})),
        )
        for probe in ends:
            self._probes.append(probe)
            self._listener(self._as_told(probe), len(self._line.candidates))
        return ends

    def _is_compared(self, finding: Finding) -> bool:
        return not self._numbers or finding.check in ("parity", *USAGE_CHECKS)

    def _why_no_search(self, good: Probe, bad: Probe) -> Exception:
        def describe(probe: Probe) -> str:
            return probe.finding.headline if probe.finding else probe.reason or ""

        for option, probe in (("--good", good), ("--bad", bad)):
            if probe.verdict == "unknown":
                return CannotRun(f"{option} {probe.version} gives no verdict, so choose another end: {describe(probe)}")
        if bad.verdict == "good" and good.verdict == "good":
            hint = "" if self._base else "; to find where the numbers moved, add --numbers"
            hint += "" if self._signature else "; to follow memory or traffic, name it with --signature"
            return UsageError(f"both ends are good: {good.version} and {bad.version} agree{hint}")
        if bad.verdict == "good":
            return UsageError(
                f"--good {good.version} is bad and --bad {bad.version} is good; swap them: {describe(good)}"
            )
        if good.verdict == "good":
            return UsageError(f"--bad {bad.version} cannot be compared with the good end: {describe(bad)}")
        return UsageError(f"both ends are bad.\n  {good.version}: {describe(good)}\n  {bad.version}: {describe(bad)}")

    def _search(self, candidates: list[Candidate], good: Probe, bad: Probe, log: list[Probe]) -> Boundary:
        probes = {0: good, len(candidates) - 1: bad}

        def test(index: int, in_question: int) -> Verdict:
            candidate = candidates[index]
            probe = probes[index] = self._judge(candidate, self._prober.observe(candidate, self._case, self._base))
            log.append(probe)
            self._listener(self._as_told(probe), in_question)
            return probe.verdict

        low, high = find_boundary(len(candidates), test)
        return Boundary(probes[low], probes[high], [candidate.name for candidate in candidates[low + 1 : high]])

    def _judge(self, candidate: Candidate, seen: Observation) -> Probe:
        probe = judge(candidate.name, seen, self._signature, whole=self._is_whole)
        found = [finding for findings in seen.findings.values() for finding in findings]
        is_compared = self._fixed and all(finding.stage and not finding.is_change for finding in found)
        if probe.finding and probe.verdict == "unknown" and is_compared:  # it has the good end's numbers, and its fault
            return dataclasses.replace(probe, verdict="good", finding=None, reason=None, others=(probe.finding,))
        return probe

    def _blame(self, older: Probe, newer: Probe, changes: PackageChanges) -> list[str]:
        """Find the packages to blame by upgrading the older day's stack one at a time, with the libraries last."""
        names = sorted((name for name, (_, new) in changes.items() if new), key=lambda name: name in LIBRARIES)
        pins = [f"{name}=={changes[name][1]}" for name in names]
        day = next(candidate.day for candidate in self._line.candidates if candidate.name == older.version)
        labels = [older.version, *(f"{older.version} up to {pin}" for pin in pins[:-1]), newer.version]
        steps = [pinned(label, pins[:count], day) for count, label in enumerate(labels)]
        if self._line.is_backwards:
            boundary = self._search(steps[::-1], newer, older, [])
        else:
            boundary = self._search(steps, older, newer, [])
        low, high = sorted(labels.index(probe.version) for probe in (boundary.good, boundary.bad))
        return names[low:high]
