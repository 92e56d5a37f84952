"""What searches are made of: candidates, what was seen on each, and the verdict on that."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Literal

from samestep.records.finding import Finding

Verdict = Literal["good", "bad", "unknown"]
#: A finding of these checks neither ends a run nor stops another check, so it cannot hide the one that is followed.
_HIDE_NOTHING = ("data", "metrics", "oracle", "resume", "export", "memory", "traffic")


@dataclass(frozen=True)
class Observation:
    """What the subject of a search did on one stack."""

    #: The findings by case id. A command has one entry.
    findings: dict[str, list[Finding]] = field(default_factory=dict)
    #: Why some or all of the subject did not run.
    obstacle: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    devices: str | None = None
    #: Why each check that a case needed did not apply.
    unchecked: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Probe:
    """The verdict of a search on one candidate."""

    #: A release, a day or a commit.
    version: str
    verdict: Verdict
    #: The finding that makes the probe bad or unknown.
    finding: Finding | None = None
    case: str | None = None
    reason: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    devices: str | None = None
    #: What else was found on this candidate.
    others: tuple[Finding, ...] = ()

    @property
    def cause(self) -> str | None:
        return self.finding.signature if self.finding else self.reason

    @property
    def story(self) -> str:
        """One line on why the probe is not good."""
        reason = " ".join((self.reason or "").split())[:200]
        own = ": ".join(filter(None, [reason, self.finding.headline if self.finding else ""]))
        return "; ".join(filter(None, [own, *(f"also {other.headline}" for other in self.others)]))


def is_followed(finding: Finding, signature: str, *, whole: bool) -> bool:
    return finding.signature == signature if whole else finding.signature.startswith(signature)


def judge(version: str, seen: Observation, signature: str | None, *, whole: bool = False) -> Probe:
    """Give the verdict on an observation.

    It is bad if a finding's signature starts with `signature` or, with `whole`, equals it. Without a signature, any
    finding but an import error makes it bad.
    """
    probe = functools.partial(Probe, version, packages=seen.packages, devices=seen.devices)
    found = [(case, finding) for case, findings in seen.findings.items() for finding in findings]

    def besides(chosen: Finding | None) -> tuple[Finding, ...]:
        """The first finding of each other check. Those of one check mostly follow from its first."""
        firsts = {(f.check, f.is_change): f for _, f in reversed(found)}
        own = chosen and (chosen.check, chosen.is_change)
        return tuple(finding for key, finding in reversed(firsts.items()) if key != own)

    for case, finding in found:
        if is_followed(finding, signature, whole=whole) if signature else not finding.is_import_error:
            return probe("bad", finding, case, others=besides(finding))
    for case, finding in found:
        if finding.check not in _HIDE_NOTHING or (signature or "").startswith(finding.check):
            return probe("unknown", finding, case, "it fails in another way", others=besides(finding))
    blind = (why for check, why in seen.unchecked.items() if not signature or signature.partition(":")[0] == check)
    obstacle = seen.obstacle or next(blind, None)
    return probe("unknown" if obstacle else "good", reason=obstacle, others=besides(None))
