"""Bisects and scans, as text and as JSON."""

from __future__ import annotations

from typing import Any

from samestep.report.json_report import finding_entry, to_json
from samestep.report.text import describe_changes, finding_rows, labelled
from samestep.search.bisect import Bisection
from samestep.search.probe import Probe
from samestep.search.scan import Scan
from samestep.stacks.stack import LIBRARIES

_SHA_LENGTH = 40


def short(version: str) -> str:
    return version[:12] if len(version) == _SHA_LENGTH and version.isalnum() else version


def bisection_text(result: Bisection) -> str:
    line, (good, bad, unknown) = result.line, (result.boundary.good, result.boundary.bad, result.boundary.unknown)
    older, newer = (bad, good) if line.is_backwards else (good, bad)
    prefix = f"{line.package} " if line.package else ""
    if unknown:
        suspects = [*(unknown[::-1] if line.is_backwards else unknown), newer.version]
        verdict = (
            f"The first {newer.verdict} {line.unit} is one of {prefix}{', '.join(map(short, suspects))}: "
            f"all but the last gave no verdict. {short(older.version)} is {older.verdict}."
        )
    else:
        verdict = (
            f"{prefix}{short(newer.version)} is the first {newer.verdict} {line.unit}; "
            f"{short(older.version)} is the last {older.verdict} one."
        )
    assert bad.finding
    verdict += " This release fixes it." if line.is_backwards and line.unit == "release" and (not unknown) else ""
    subject = next(candidate.remark for candidate in line.candidates if candidate.name == newer.version)
    blamed = {name: result.changes[name] for name in result.blamed}
    others = {name: change for name, change in result.changes.items() if name != line.package and name not in blamed}
    rows = [
        ("commit", subject),
        ("blame", describe_changes(blamed)),
        ("case", bad.case or ""),
        ("devices", bad.devices or ""),
        ("finding", bad.finding.headline),
        *finding_rows(bad.finding),
        *(("also", f"on {short(probe.version)}, {f.headline}") for probe in (good, bad) for f in probe.others),
        ("also", f"changed: {describe_changes(others)}" if others else "nothing else changed"),
    ]
    return "\n".join([verdict, *labelled([row for row in rows if row[1]])])


def bisection_json(result: Bisection) -> str:
    good, bad = result.boundary.good, result.boundary.bad
    assert bad.finding
    return to_json(
        package=result.line.package,
        unit=result.line.unit,
        last_good=good.version,
        first_bad=bad.version,
        is_fix=result.line.is_backwards,
        unknown_between=result.boundary.unknown,
        blamed=result.blamed,
        changed=result.changes,
        finding=finding_entry(bad.finding),
        probes=[probe_entry(probe) for probe in result.probes],
    )


def scan_text(scan: Scan) -> str:
    spans = [" to ".join(dict.fromkeys([probes[0].version, probes[-1].version])) for probes in scan.stretches]
    width = max(map(len, spans))
    lines = []
    before = [None, *(probe.verdict for probe, *_ in scan.stretches)]
    for span, (first, *rest), earlier in zip(spans, scan.stretches, before, strict=False):
        fix = f"{first.version}: this release fixes it" if (earlier, first.verdict) == ("bad", "good") else ""
        lines.append(f"{first.verdict:<7} {span:<{width}}  {'; '.join(filter(None, [fix, first.story]))}".rstrip())
        unlike = (probe for probe in rest if probe.cause != first.cause)
        lines += [f"{'':<7} {'':<{width}}  but {probe.version}: {probe.story}" for probe in unlike]
    if devices := sorted({probe.devices for probe in scan.probes if probe.devices}):
        lines.append(f"on {' and '.join(devices)} devices")
    verdicts = {probe.verdict for probe in scan.probes} - {"unknown"}
    if scan.requirement:
        lines += ["", "To exclude the bad releases:", scan.requirement]
    elif scan.makes_no_difference:
        lines += [
            "",
            f"The version of {scan.package} makes no difference: every release with a verdict is {min(verdicts)}.",
        ]
    elif "good" not in verdicts:
        lines += ["", f"No release of {scan.package} in this range was found to be good."]
    return "\n".join(lines)


def scan_json(scan: Scan) -> str:
    return to_json(
        package=scan.package,
        requirement=scan.requirement,
        makes_no_difference=scan.makes_no_difference,
        probes=[probe_entry(probe) for probe in scan.probes],
    )


def probe_entry(probe: Probe) -> dict[str, Any]:
    return {
        "version": probe.version,
        "verdict": probe.verdict,
        "reason": probe.reason,
        "case": probe.case,
        "devices": probe.devices,
        "finding": probe.finding and finding_entry(probe.finding),
        "other_findings": [finding_entry(finding) for finding in probe.others],
        "versions": {name: probe.packages[name] for name in LIBRARIES if name in probe.packages},
    }
