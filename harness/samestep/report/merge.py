"""Several stored reports as one, and the exit status that goes with a report."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from samestep.engine.results import exit_status_for
from samestep.errors import CannotRun, UsageError
from samestep.report.json_report import SCHEMA, config_changes_of
from samestep.report.stored import BisectReport, ExploreReport, Report, RunReport, Shard, parse_report


def merge_reports(reports: Sequence[tuple[Path, dict[str, Any]]]) -> dict[str, Any]:
    """Join reports of runs, keeping each case as it was written. The result can be merged with a late shard."""
    runs: list[tuple[Path, RunReport]] = []
    for file, report in reports:
        parsed = parse_report(report)
        if isinstance(parsed, RunReport) and not isinstance(parsed, ExploreReport):
            runs.append((file, parsed))
        elif len(reports) == 1:
            return report
        else:
            raise UsageError(f"{file}: only reports of run and compare can be merged; give this one alone")
    shards = _shards(runs)
    _refuse_repeated_cases(runs)
    selections = {run.selection: file for file, run in runs if run.shards and run.selection}
    if len(selections) > 1:
        first, second, *_ = selections.values()
        raise UsageError(f"{first} and {second} are shards of different selections of cases")
    in_order = sorted(range(len(runs)), key=lambda index: runs[index][1].shards)
    nightlies = [report for index in in_order if "culprits" in (report := reports[index][1])]
    cases = [case for index in in_order for case in reports[index][1]["cases"]]
    return {
        "schema": SCHEMA,
        "shard": None,
        "merged_shards": [list(shard) for shard in shards],
        "selection": next(iter(selections), runs[0][1].selection if len(runs) == 1 else None),
        "selected": sum(len(run.cases) + run.unfinished for _, run in runs),
        **config_changes_of(cases),
        "cases": cases,
        **({"culprits": [culprit for report in nightlies for culprit in report["culprits"]]} if nightlies else {}),
    }


def _shards(runs: Sequence[tuple[Path, RunReport]]) -> list[Shard]:
    files: dict[Shard, Path] = {}
    for file, run in runs:
        for index, count in run.shards:
            if (index, count) in files:
                raise UsageError(f"shard {index}/{count} is given twice: in {files[index, count]} and in {file}")
            (first_index, first_count), first_file = next(iter(files.items()), ((index, count), file))
            if count != first_count:
                raise UsageError(
                    f"{first_file} has shard {first_index}/{first_count} and {file} has shard {index}/{count}: "
                    "they are not parts of one run"
                )
            files[index, count] = file
    return sorted(files)


def _refuse_repeated_cases(runs: Sequence[tuple[Path, RunReport]]) -> None:
    """Raise if a case is there twice.

    The same case on another stack, device or launcher is another result, unless the reports are shards of one run.
    """
    files: dict[Hashable, Path] = {}
    for file, run in runs:
        own: dict[Hashable, Path] = {}
        for case in run.cases:
            if case.devices is None and not run.shard:
                continue  # it never reached a stack, so nothing tells two runs of it apart
            target = (case.devices, case.rerun, *sorted(case.versions.items()))
            key = (case.file, case.scenario, case.id, None if run.shard else target)
            if key in files:
                raise UsageError(f"case {case.id} is given twice: in {files[key]} and in {file}")
            own[key] = file
        files |= own


def report_status(report: Report) -> int:
    """Return the exit status of the command that made the report. A missing case counts as unable to run."""
    if isinstance(report, BisectReport):
        return 0
    if not isinstance(report, RunReport):
        verdicts = {probe.verdict for probe in report.probes}
        return 1 if "bad" in verdicts else 0 if "good" in verdicts else CannotRun.exit_status
    statuses = {case.status for case in report.cases}
    if isinstance(report, ExploreReport):
        return 1 if report.failures else 0 if statuses & {"passed", "failed"} else CannotRun.exit_status
    if report.missing_shards or report.unfinished:
        statuses.add("error")
    return exit_status_for(statuses, misconfigured=any(case.misconfigured for case in report.cases))
