"""Probing every release in a range, because bugs come back."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from samestep.search.probe import Probe, judge
from samestep.search.prober import Listener, Prober


@dataclass(frozen=True)
class Scan:
    package: str
    #: Oldest first.
    probes: list[Probe]

    @property
    def stretches(self) -> list[list[Probe]]:
        """Neighbours with the same verdict for the same reason."""
        alike = itertools.groupby(self.probes, lambda p: (p.verdict, p.finding and p.finding.signature))
        return [list(stretch) for _, stretch in alike]

    @property
    def makes_no_difference(self) -> bool:
        known = [(p.verdict, p.finding and p.finding.signature) for p in self.probes if p.verdict != "unknown"]
        return len(known) > 1 and len(set(known)) == 1

    @property
    def requirement(self) -> str | None:
        """Excludes the bad releases. None unless there are both good and bad ones."""
        if not {"good", "bad"} <= {probe.verdict for probe in self.probes}:
            return None
        return self.package + ",".join(f"!={probe.version}" for probe in self.probes if probe.verdict == "bad")


def scan(prober: Prober, listener: Listener, signature: str | None) -> Scan:
    line = prober.line
    candidates = line.candidates[::-1] if line.is_backwards else line.candidates
    probes: list[Probe] = []
    for candidate in candidates:
        probes.append(judge(candidate.name, prober.observe(candidate), signature))
        listener(probes[-1], len(candidates) - len(probes))
    prober.finish()
    return Scan(line.package or "", probes)
