"""What the HTML and Markdown pages say about a bisect, a scan or a probe."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from samestep.records.finding import Finding
from samestep.report.page_run import counted, describe_versions, device_words
from samestep.report.search import short
from samestep.report.stored import BisectReport, ProbeReport, ScanReport, StoredProbe
from samestep.report.text import describe_changes

#: A function that marks up a text of the user's inside a sentence.
Quote = Callable[[str], str]


@dataclass(frozen=True)
class Evidence:
    """A finding, with where it was seen."""

    finding: Finding
    rows: list[tuple[str, str]]


def search_name(report: ProbeReport) -> str:
    return {BisectReport: "bisect", ScanReport: "scan"}.get(type(report), "probe")


def search_title(report: ProbeReport, quote: Quote = str) -> str:
    if isinstance(report, BisectReport):
        verdict = "good" if report.is_fix else "bad"
        unit = report.unit if report.unit in ("release", "commit", "day") else "version"
        named = [quote(f"{report.package or ''} {short(version)}".strip()) for version in suspects(report)]
        if len(named) > 1:
            return f"The first {verdict} {unit} is one of {len(named)}, from {named[0]} to {named[-1]}"
        return f"{named[0]} is the first {verdict} {unit}"
    if isinstance(report, ScanReport):
        bad = sum(probe.verdict == "bad" for probe in report.probes)
        releases = f"{counted(len(report.probes), 'release')} of {quote(report.package or 'the package')}"
        if all(probe.verdict == "unknown" for probe in report.probes):
            return f"No verdict on {releases}"
        return f"{bad or 'None'} of {releases} {'are' if bad > 1 else 'is'} bad"
    return f"The verdict is {report.probes[0].verdict}"


def search_remarks(report: ProbeReport, quote: Quote = str) -> list[str]:
    remarks = []
    if isinstance(report, BisectReport):
        older, verdict = (report.first_bad, "bad") if report.is_fix else (report.last_good, "good")
        if report.unknown_between:
            remarks.append(f"All but the last gave no verdict. {quote(short(older))} is {verdict}.")
        else:
            remarks.append(f"{quote(short(older))} is the last {verdict} one.")
        if blamed := describe_changes({name: report.changed.get(name, (None, None)) for name in report.blamed}):
            remarks.append(f"The change comes from {quote(blamed)}.")
    elif isinstance(report, ScanReport):
        if report.makes_no_difference:
            remarks.append("The version makes no difference.")
        if unknown := sum(probe.verdict == "unknown" for probe in report.probes):
            remarks.append(f"{counted(unknown, 'release')} gave no verdict.")
    return remarks


def search_facts(report: ProbeReport) -> list[str]:
    devices = dict.fromkeys(filter(None, [report.devices, *(probe.devices for probe in report.probes)]))
    where = f" on {' and '.join(map(device_words, devices))}" if devices else ""
    return [counted(len(report.probes), "probe") + where]


def suspects(report: BisectReport) -> list[str]:
    """Return the versions that may have brought the change, oldest first."""
    if report.is_fix:
        return [*reversed(report.unknown_between), report.last_good]
    return [*report.unknown_between, report.first_bad]


def evidence(report: ProbeReport) -> list[Evidence]:
    """Return a bisect's finding or, for other searches, the first probe with each distinct finding."""
    if isinstance(report, BisectReport):
        bad = next((probe for probe in report.probes if probe.version == report.first_bad), None)
        told = [report.package, *report.blamed]
        others = describe_changes({name: change for name, change in report.changed.items() if name not in told})
        also = ("also", f"changed: {others}" if others else "nothing else changed")
        return [Evidence(report.finding, [*(_where(bad) if bad else []), also])] if report.finding else []
    distinct: dict[str, Evidence] = {}
    for probe in report.probes:
        if probe.finding and probe.verdict == "bad":
            distinct.setdefault(probe.finding.signature, Evidence(probe.finding, _where(probe)))
    return list(distinct.values())


def _where(probe: StoredProbe) -> list[tuple[str, str]]:
    rows = [("seen in", short(probe.version)), ("case", probe.case), ("stack", describe_versions(probe.versions))]
    return [(label, text) for label, text in rows if text]


def timeline(report: ProbeReport) -> list[StoredProbe]:
    """Return the probes, oldest first, leaving out those whose order the report does not tell."""
    if not isinstance(report, BisectReport):
        return report.probes
    if report.unit != "commit":
        dated = [(age, probe) for probe in report.probes if (age := _age(probe.version))]
        return [probe for _, probe in sorted(dated, key=lambda pair: pair[0])]
    # Hashes have no order, but each good or bad probe of a bisect is closer to the change than the one before it.
    good, bad = ([probe for probe in report.probes if probe.verdict == verdict] for verdict in ("good", "bad"))
    between = [probe for version in report.unknown_between for probe in report.probes if probe.version == version]
    line = [*good, *between, *reversed(bad)]
    return line[::-1] if report.is_fix else line


def _age(release_or_day: str) -> Version | None:
    try:
        return Version(release_or_day.replace("-", "."))
    except InvalidVersion:
        return None


def stretches(report: ProbeReport) -> list[list[StoredProbe]]:
    """Group neighbouring probes that have the same verdict for the same cause."""

    def cause(probe: StoredProbe) -> tuple[str, str | None]:
        return probe.verdict, probe.finding.signature if probe.finding else probe.reason

    return [list(stretch) for _, stretch in itertools.groupby(report.probes, cause)]


def probe_remark(probe: StoredProbe) -> str:
    own = ": ".join(filter(None, [probe.reason, probe.finding.headline if probe.finding else None]))
    return "; ".join(filter(None, [own, *(f"also {other.headline}" for other in probe.other_findings)]))
