"""`samestep explain`."""

from __future__ import annotations

import io
import shlex
import sys
from pathlib import Path
from typing import Any

import click
from ruamel.yaml import YAML

from samestep.cli.options import (
    Arguments,
    TakesCommand,
    command_options,
    gpu_memory_option,
    launch_options,
    selection_options,
    shared_options,
)
from samestep.cli.outputs import holds_report, writable, write_all, write_report
from samestep.credentials import hide
from samestep.engine.results import CaseResult
from samestep.engine.session import Session
from samestep.errors import CannotRun, UsageError
from samestep.launch.supervisor import tail
from samestep.progress import Progress
from samestep.records.job import Command, RunFolder
from samestep.report.explanation import Reproduction, bug_report, explanation_json, explanation_text
from samestep.report.live import plain_lines
from samestep.report.reproduction import BUG_SHOWN, NoScript, script_for
from samestep.report.terminal import make_console
from samestep.report.text import printable, shell_line
from samestep.scenario.case import Case, unaltered_case
from samestep.scenario.selection import select
from samestep.search.explain import Explainer, Explanation, without_expectations
from samestep.stacks.provider import StackChoice

#: It is written first, and tells a later call that the files beside it may be replaced.
_MARKER = "explanation.json"
_FILES = ("scenario.yaml", "reproduce.py", "reproduce.sh", "report.md")
_SCRIPT_SECONDS = 900.0


@click.command("explain", cls=TakesCommand)
@click.argument("files", metavar="[FILE]... [-- COMMAND...]", nargs=-1)
@click.option(
    "--output",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    default="explanation",
    show_default=True,
    callback=writable,
    help="Where the script, the smallest scenario and the draft of a report are written.",
)
@click.option(
    "--budget",
    metavar="SECONDS",
    type=click.FloatRange(min=0),
    default=300,
    show_default=True,
    help="For the searches of the smallest settings and of the first bad release.",
)
@command_options()
@gpu_memory_option
@selection_options
@launch_options
@shared_options
def command(output: Path, budget: float, **options: Any) -> None:
    """Take the first case that fails, or the command after --, to a report that a maintainer can act on."""
    arguments, console = Arguments(**options), make_console()
    if not arguments.files and not arguments.words:
        raise UsageError("give a scenario or, after --, a command")
    cases = select(arguments.every_case(), arguments.expression, arguments.ids)
    _claim(output, arguments.files)
    with Session(arguments.options, plain_lines(console)) as session:
        explainer = Explainer(session, _first_failure(session, cases), budget)
        known = explainer.explanation
        explainer.shrink()
        script = _reproduce(session, known, output)
        explainer.find_first_release()
    scenario, draft = _scenario(known, arguments.options.stack), output / "report.md"
    texts = {
        output / "scenario.yaml": lambda: scenario,
        draft: lambda: bug_report(known, script, scenario),
        **dict.fromkeys((output / _MARKER, arguments.json_file), lambda: explanation_json(known, script, draft)),
    }
    try:
        write_all(texts.items())
    finally:
        console.print("\n" + printable(explanation_text(known, script, draft)))
    sys.exit(0)


def _claim(folder: Path, inputs: tuple[str, ...]) -> None:
    """Remove an earlier explanation, and refuse to replace any other file."""
    present = [path for name in _FILES if (path := folder / name).exists()]
    if read := next((path for path in present if path.resolve() in (Path(f).resolve() for f in inputs)), None):
        raise UsageError(f"--output: {read} would be replaced as it is read; name another folder")
    marker = folder / _MARKER
    if not holds_report(marker) and (foreign := next(filter(Path.exists, [marker, *present]), None)):
        raise UsageError(f"--output: {foreign} is not from samestep explain; name another folder, or remove it first")
    for path in present:
        path.unlink()
    write_report(marker, '{"schema": 1, "finding": null, "notes": ["The explanation is unfinished."]}\n')


def _first_failure(session: Session, cases: list[Case]) -> CaseResult:
    results = []
    for case in cases:
        session.notify(Progress("running", f"running {case.id}"))
        results.append(result := session.run_case(without_expectations(case)))
        if result.findings:
            return result
    if broken := next((result for result in results if result.status in ("error", "inconclusive")), None):
        raise (UsageError if broken.misconfigured else CannotRun)(f"{broken.case.id}: {broken.reason}")
    raise UsageError(f"there is nothing to explain: {results[0].reason or 'no selected case has a finding'}")


def _reproduce(session: Session, known: Explanation, folder: Path) -> Reproduction:
    """Write the script, and run it to see whether it shows the finding."""
    case, finding = known.result.case, known.finding
    try:
        script = script_for(known.result, finding)
    except NoScript as reason:
        return Reproduction(problem=f"There is no script: {reason}.")
    write_report(path := folder / script.name, hide(script.text))
    stack = session.options.stack.over(case.settings.stack.packages, case.settings.stack.as_of)
    target = session.target(case, session.options.stack)
    pins = [word for package in stack.packages for word in ("--with", package)]
    if case.settings.command:
        return Reproduction(
            path, shell_line(["samestep", "check", "--gpus", str(script.gpus), *pins, "--", "sh", str(path)]), True
        )
    python = shlex.join([str(target.stack.python), str(path)])
    on_gpus = shell_line(
        [
            "samestep",
            "exec",
            "--gpus",
            str(script.gpus),
            "--python",
            str(target.stack.python),
            "--",
            "python",
            str(path),
        ]
    )
    session.notify(Progress("running", f"running {path}"))
    command = Command(("python", str(path.absolute())), str(folder.absolute()), {"HF_HUB_OFFLINE": "1"})
    done = session.run_case(
        unaltered_case(command, script.gpus or 1, _SCRIPT_SECONDS), StackChoice(python=target.stack.python)
    )
    log = RunFolder(done.logs).launcher_log if done.logs else None
    lines = tail(log, 20).splitlines() if log else []
    output = [line for line in lines if line.startswith("step ")]
    if finding.stage or finding.check == "data":
        shows = done.exit_status == 1 and BUG_SHOWN in lines
    else:
        seen = [*done.findings, *filter(None, [done.crash])]
        same = (each for each in seen if each.location == finding.location or each.signature == finding.signature)
        output = list(dict.fromkeys(each.headline for each in same))
        shows = bool(output)
    problem = (
        None
        if shows
        else f"The script did not show the finding, so the draft gives the scenario; see {log or done.reason}."
    )
    return Reproduction(path, on_gpus if script.gpus else python, shows, output, problem)


def _scenario(known: Explanation, chosen: StackChoice) -> str:
    own = known.result.case.settings.stack
    stack = chosen.over(own.packages, own.as_of)
    written = {key: value for key, value in (("packages", list(stack.packages)), ("as_of", stack.as_of)) if value}
    settings = {name: value for name, value in known.settings.items() if name != "stack"}
    writer, text = YAML(), io.StringIO()
    writer.width = 1000
    writer.dump({**settings, **({"stack": written} if written else {})}, text)
    return hide(text.getvalue())
