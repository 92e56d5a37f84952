"""What the HTML and Markdown pages say about cases."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ruamel.yaml import YAML

from samestep.engine.results import Status
from samestep.records.layout import MODES
from samestep.report.fit import fit_rows
from samestep.report.grid import STATUSES, Grid, make_grid, tally
from samestep.report.page_memory import usage_rows
from samestep.report.stored import RunReport, StoredCase, StoredCulprit
from samestep.report.table import notes_beside
from samestep.report.text import describe_changes, describe_gaps, describe_reach, scope_rows
from samestep.scenario.settings import Settings

_DEFAULTS = Settings().model_dump(mode="json")
_NAMED_SHARDS = 20
_DEVICE_WORDS = {"virtual": "virtual GPUs", "cuda": "real GPUs"}


def only_check(report: RunReport) -> StoredCase | None:
    """Return the case of a report that holds nothing but the check of one command."""
    is_alone = len(report.cases) == 1 and not (report.shards or report.unfinished or report.culprits)
    return report.cases[0] if is_alone and report.cases[0].settings.get("command") else None


def gpus_of(case: StoredCase) -> int | None:
    return gpus if isinstance(gpus := case.settings.get("gpus"), int) else None


def case_grid(cases: Sequence[StoredCase]) -> Grid:
    return make_grid(case.settings for case in cases)


def worst_first(cases: Iterable[StoredCase]) -> list[StoredCase]:
    return sorted(cases, key=lambda case: STATUSES.index(case.status))


def status_counts(cases: Iterable[StoredCase]) -> list[tuple[Status, int]]:
    return tally(case.status for case in cases)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count != 1 else ''}"


def run_title(report: RunReport) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in status_counts(report.cases)) or "no cases"
    return f"Incomplete: {counts}" if report.missing_shards or report.unfinished else counts


def shortfalls(report: RunReport) -> list[str]:
    """Return a sentence for each way in which the report is incomplete."""
    sentences = []
    if missing := report.missing_shards:
        named = ", ".join(map(str, missing[:_NAMED_SHARDS])) + (", …" if len(missing) > _NAMED_SHARDS else "")
        subject = f"Shard{'s' if len(missing) > 1 else ''} {named} of {report.merged_shards[0][1]}"
        sentences.append(f"{subject} {'are' if len(missing) > 1 else 'is'} missing.")
    if report.unfinished:
        sentences.append(f"The run was cut short: {report.unfinished} of {report.selected} cases did not finish.")
    if not report.shard and not report.unfinished and all(case.status == "skipped" for case in report.cases):
        sentences.append("Nothing ran.")
    return sentences


def culprit_rows(culprit: StoredCulprit) -> list[tuple[str, str]]:
    rows = [("cases", ", ".join(culprit.cases)), ("stopped", culprit.obstacle)]
    return [(label, text) for label, text in rows if text]


def device_words(devices: str) -> str:
    return _DEVICE_WORDS.get(devices, "unknown devices")


def run_facts(report: RunReport) -> list[str]:
    """Return short facts about the run for a heading. They hold no text of the user's, so they need no escaping."""
    kinds = Counter(device_words(case.devices) for case in report.cases if case.devices)
    facts = [f"{counted(count, 'case')} on {words}" for words, count in kinds.items()]
    if cached := sum(case.cached for case in report.cases):
        facts.append(f"{cached} cached")
    if report.shard:
        facts.append(f"shard {report.shard[0]} of {report.shard[1]}")
    elif report.merged_shards:
        facts.append(f"merged from {counted(len(report.merged_shards), 'shard')}")
    return facts


def describe_versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def stacks_used(cases: Iterable[StoredCase]) -> list[tuple[str, int]]:
    return Counter(describe_versions(case.versions) for case in cases if case.versions).most_common()


def case_rows(case: StoredCase, *, has_table: bool = False) -> list[tuple[str, str]]:
    """The labelled lines under a case's findings, less what its table says if it has one."""
    if has_table:
        case = replace(case, notes=notes_beside(case), checked=[], not_checked={}, reached=[])
    rows = [("reason", case.reason), *(("note", note) for note in case.notes)]
    rows += [("remark", remark) for remark in case.remarks]
    rows += [row for row in scope_rows(case.checked, case.not_checked, case.changed) if row not in rows]
    if case.reached and case.settings.get("command"):
        rows.append(("reached", describe_reach(case.reached)))
    if case.comparison:
        rows += [
            ("changed", describe_changes(case.comparison.changed_packages)),
            ("gaps", describe_gaps(case.comparison)),
        ]
    rows += fit_rows(case.fit) + usage_rows(case)
    if case.devices:
        rows.append(("devices", device_words(case.devices) + (", from a stored run" if case.cached else "")))
    rows.append(("stack", describe_versions(case.versions)))
    return [(label, text) for label, text in rows if text]


def scenario_text(case: StoredCase) -> str:
    """A scenario of this case alone, with the settings that differ from the defaults."""
    is_command = bool(case.settings.get("command"))
    defaults = dict(_DEFAULTS, gpus=None) if is_command else dict(_DEFAULTS, trainer=None, parallelism=None)
    parallelism = case.settings.get("parallelism")
    if parallelism == "single" and not is_command:
        defaults["gpus"] = 1
    chosen: dict[str, Any] = {name: value for name, value in case.settings.items() if value != defaults.get(name)}
    if isinstance(parallelism, str) and parallelism not in MODES:
        # A config file of the user's has defaults of its own for these.
        chosen |= {name: case.settings[name] for name in ("gpus", "grad_accum", "precision") if name in case.settings}
    if isinstance(chosen.get("stack"), dict):
        chosen["stack"] = {key: value for key, value in chosen["stack"].items() if value}
    if not chosen:
        return ""
    writer, text = YAML(), io.StringIO()
    writer.width = 1000
    writer.dump(chosen, text)
    return text.getvalue().rstrip("\n")
