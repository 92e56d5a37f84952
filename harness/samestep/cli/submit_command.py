"""`samestep submit`."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from pydantic import TypeAdapter

from samestep import credentials
from samestep.cli.running import ReportedRun, RunArguments, case_options
from samestep.engine.results import CaseResult
from samestep.errors import CannotRun, UsageError
from samestep.launch.slurm import FinishedJob, JobArray, require_slurm
from samestep.launch.supervisor import tail
from samestep.report.json_report import case_entry, to_json
from samestep.report.merge import merge_reports
from samestep.report.stored import MAX_SHARDS, StoredCase, read_report
from samestep.report.terminal import Terminal
from samestep.scenario.case import Case
from samestep.scenario.selection import shard_of

_COUNT = click.IntRange(min=1)
#: Those of a run that nothing interrupted.
_OWN_STATUSES = (0, 1, UsageError.exit_status, CannotRun.exit_status)
_CUT_SHORT = {None: "died", 130: "was cancelled or met its time limit"}


@click.command("submit")
@click.option("--shards", metavar="N", type=click.IntRange(1, MAX_SHARDS), default=1, help="Split over N jobs.")
@click.option("--partition", metavar="NAME", help="Slurm's partition.")
@click.option("--gpus-per-node", metavar="N", type=_COUNT, help="GPUs for each job. Virtual devices need none.")
@click.option("--cpus", metavar="N", type=_COUNT, default=2, show_default=True, help="Cores for each job.")
@click.option("--mem", metavar="SIZE", help="Memory for each job, such as 16G.")
@click.option("--time", "minutes", metavar="MINUTES", type=_COUNT, default=60, show_default=True, help="For each job.")
@click.option("--sbatch", metavar="NAME[=VALUE]", multiple=True, help="Any other option of sbatch. Repeatable.")
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="samestep-jobs",
    show_default=True,
    help="For logs and reports. The nodes must share it.",
)
@case_options
def command(
    shards: int,
    partition: str | None,
    gpus_per_node: int | None,
    cpus: int,
    mem: str | None,
    minutes: int,
    sbatch: tuple[str, ...],
    folder: Path,
    **options: Any,
) -> None:
    """Run scenarios as Slurm jobs, wait for them, and report as `run` does."""
    arguments = RunArguments(**options)
    if arguments.shard:
        raise UsageError("submit runs every shard; give their number with --shards")
    reported, run = ReportedRun(arguments, ["run"]), _run_command(arguments)
    cases = reported.cases
    shards = min(shards, len(cases))
    named = {"partition": partition, "gpus-per-node": gpus_per_node, "cpus-per-task": cpus, "mem": mem}
    resources = _sbatch_options([*(f"{name}={value}" for name, value in named.items() if value), *sbatch])
    require_slurm()
    os.environ.update(credentials.for_children())  # jobs inherit it, whereas their commands are written to files
    folder = _new_folder(folder)
    files = [folder / f"shard-{number}.json" for number in range(1, shards + 1)]
    commands = [[*run, f"--shard={number}/{shards}", f"--json={file}"] for number, file in enumerate(files, 1)]

    reports: list[tuple[Path, dict[str, Any]]] = []
    results: list[CaseResult] = []
    terminal = Terminal(len(cases), is_verbose=arguments.verbose)

    try:
        with terminal, JobArray(folder, minutes, resources) as jobs:
            terminal.remark(f"submitted job {jobs.submit(commands)}; its logs are in {folder}")
            for job in jobs.finished_jobs(terminal.remark):
                shard = (job.index + 1, shards)
                own_cases = shard_of(cases, *shard)
                entries = job_entries(own_cases, files[job.index], job)
                reports.append((files[job.index], {"schema": 1, "shard": shard, "cases": entries}))
                for case, entry in zip(own_cases, entries, strict=True):
                    results.append(_result(case, entry))
                    terminal.case_started(case)
                    terminal.case_finished(results[-1])
    finally:
        if results:
            reported.report(terminal, results, lambda: to_json(**merge_reports(reports)))
    sys.exit(reported.exit_status(results))


def _run_command(arguments: RunArguments) -> list[str]:
    words = [f"./{file}" if file.startswith("-") else file for file in arguments.files]
    words += [
        *(["-k", arguments.expression] if arguments.expression else []),
        *(f"--case={name}" for name in arguments.ids),
    ]
    words += ["-j", str(arguments.jobs or "auto"), *(["--no-cache"] if arguments.no_cache else [])]
    return [sys.executable, "-m", "samestep", "run", *words, *arguments.options.as_arguments()]


def _sbatch_options(texts: Sequence[str]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for text in texts:
        # Each becomes one line of a shell script.
        parts = re.fullmatch(r"(?:--)?([a-z][a-z-]*)(?:=(.+))?", text)
        if not parts or not text.isprintable():
            raise UsageError(f"{text!r} is not an option of sbatch; write it like account=research")
        if parts[1] in ("array", "nodes", "ntasks", "ntasks-per-node", "output", "error", "time"):
            raise UsageError(f"--sbatch: samestep sets {parts[1]} itself")
        options[parts[1]] = parts[2] or True
    return options


def _new_folder(parent: Path) -> Path:
    parent = parent.absolute()
    if "%" in str(parent) or not str(parent).isprintable():
        raise UsageError(f"--folder: Slurm cannot write to {str(parent)!r}, for its % or control character")
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    except OSError as error:
        raise CannotRun(f"cannot make a folder in {parent}: {error.strerror}") from None


def job_entries(cases: Sequence[Case], file: Path, job: FinishedJob) -> list[dict[str, Any]]:
    """A job's report on each of its cases. Those that it did not finish are errors."""
    try:
        reported = {(entry["file"], entry["id"]): entry for entry in read_report(file)["cases"]}
    except UsageError:  # missing, or cut off
        reported = {}
    if job.status not in _OWN_STATUSES:
        # Slurm signals every process of a job at once, so the cases in progress may have seen their ranks die.
        reported = {key: entry for key, entry in reported.items() if not _may_be_cut_short(entry)}
    how = _CUT_SHORT.get(job.status, f"exited with status {job.status}")
    log = tail(job.log, 30)
    reason = f"job {job.job_id} {how} without a result for this case. " + (
        f"The end of {job.log}:\n{log}" if log else f"It wrote nothing to {job.log}; do the nodes share it?"
    )
    return [
        reported.get((str(case.file), case.id)) or case_entry(CaseResult(case, status="error", reason=reason))
        for case in cases
    ]


def _may_be_cut_short(entry: dict[str, Any]) -> bool:
    kinds = {finding["kind"] for finding in entry["findings"]}
    return entry["status"] == "error" or bool(kinds & {"rank died", "launcher died"})


def _result(case: Case, entry: dict[str, Any]) -> CaseResult:
    return CaseResult(case, **TypeAdapter(StoredCase).validate_python(entry).stored_fields())
