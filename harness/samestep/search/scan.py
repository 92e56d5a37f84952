"""Probing every release in a range, because bugs come back."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from samestep.search.probe import Probe, judge
from samestep.search.prober import Listener, Prober


@dataclass(frozen=True)
class Scan:
    """The verdicts on every release of a package in a range."""

    package: str
    #: One probe for each release, oldest first.
    probes: list[Probe]

    @property
    def stretches(self) -> list[list[Probe]]:
        """The probes, grouped into neighbours with the same verdict."""
        return [list(stretch) for _, stretch in itertools.groupby(self.probes, lambda probe: probe.verdict)]

    @property
    def makes_no_difference(self) -> bool:
        known = [probe.cause for probe in self.probes if probe.verdict != "unknown"]
        return len(known) > 1 and len(set(known)) == 1

    @property
    def requirement(self) -> str | None:
        """A requirement that excludes the bad releases, or None unless there are both good and bad ones."""
        if not {"good", "bad"} <= {probe.verdict for probe in self.probes}:
            return None
        return self.package + ",".join(f"!={probe.version}" for probe in self.probes if probe.verdict == "bad")


def scan(prober: Prober, listener: Listener, signature: str | None, *, needs_base: bool = False) -> Scan:
    """With `needs_base`, each release is compared with the first one that ran without a finding."""
    line = prober.line
    candidates = line.candidates[::-1] if line.is_backwards else line.candidates
    probes: list[Probe] = []
    base = None
    for candidate in candidates:
        probes.append(judge(candidate.name, prober.observe(candidate, base=base), signature))
        if needs_base and base is None and probes[-1].verdict == "good":
            base = candidate
        listener(probes[-1], len(candidates) - len(probes))
    prober.finish()
    return Scan(line.package or "", probes)
