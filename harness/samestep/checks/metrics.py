"""`metrics`: a number that the run reports for all ranks is the one that one process reports."""

from __future__ import annotations

from samestep.checks import parity
from samestep.checks.compare import evaluation, logs
from samestep.checks.run import Evidence, NotApplicable, NothingToCompare
from samestep.records.finding import Finding


def check(evidence: Evidence) -> list[Finding]:
    findings, reasons, timeline = list[Finding](), list[NotApplicable](), evidence.run.timeline
    if timeline.of("logged") or timeline.of("evaluated"):
        parity.find_reference(evidence)
    for compare in (logs.findings, evaluation.findings):
        try:
            findings += compare(evidence)
        except NotApplicable as reason:
            reasons.append(reason)
    refusal = next((reason for reason in reasons if not isinstance(reason, NothingToCompare)), None)
    if not findings and (refusal or len(reasons) == 2):
        raise refusal or NothingToCompare(", and ".join(dict.fromkeys(map(str, reasons))))
    return findings
