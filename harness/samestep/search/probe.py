"""What searches are made of: candidates, what was seen on each, and the verdict on that."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Literal

from samestep.records.finding import Finding

Verdict = Literal["good", "bad", "unknown"]

#: Errors that say that the code does not load, which is no verdict on how it trains.
_DOES_NOT_LOAD = ("ImportError", "ModuleNotFoundError", "SyntaxError", "IndentationError")


@dataclass(frozen=True)
class Observation:
    """What the subject of a search did on one stack."""

    #: By case id. A command has one entry.
    findings: dict[str, list[Finding]] = field(default_factory=dict)
    #: Why some or all of it did not run.
    obstacle: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    devices: str | None = None


@dataclass(frozen=True)
class Probe:
    #: A release, a day or a commit.
    version: str
    verdict: Verdict
    #: The finding that makes it bad, or what makes it unknown.
    finding: Finding | None = None
    case: str | None = None
    reason: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    devices: str | None = None

    @property
    def cause(self) -> str | None:
        return self.finding.signature if self.finding else self.reason


def judge(version: str, seen: Observation, signature: str | None, *, whole: bool = False) -> Probe:
    """Bad if a finding's signature starts with `signature`, or is the `whole` of it.

    With none to follow, any finding of code that loads is.
    """
    probe = functools.partial(Probe, version, packages=seen.packages, devices=seen.devices)
    found = [(case, finding) for case, findings in seen.findings.items() for finding in findings]
    for case, finding in found:
        is_followed = finding.signature == signature if whole else finding.signature.startswith(signature or "")
        if is_followed if signature else not _does_not_load(finding):
            return probe("bad", finding, case)
    if found:
        case, finding = found[0]
        return probe("unknown", finding, case, "it fails in another way")
    return probe("unknown" if seen.obstacle else "good", reason=seen.obstacle)


def _does_not_load(finding: Finding) -> bool:
    # transformers and TRL wrap the errors of their lazy imports.
    return finding.check == "crash" and (finding.kind.startswith(_DOES_NOT_LOAD) or "Failed to import" in finding.kind)
