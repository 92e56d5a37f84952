"""`samestep explore`."""

from __future__ import annotations

import io
import itertools
import shlex
import sys
from pathlib import Path
from typing import Any

import click
from ruamel.yaml import YAML

from samestep.cli.options import Arguments, launch_options, shared_options
from samestep.cli.outputs import writable, write_report
from samestep.engine.options import Options
from samestep.engine.results import CaseResult
from samestep.engine.session import Session
from samestep.errors import CannotRun
from samestep.records.layout import MODES
from samestep.report.json_report import case_entry, finding_entry, to_json
from samestep.report.live import plain_lines
from samestep.report.terminal import make_console
from samestep.report.text import describe_result, printable
from samestep.scenario.case import Case
from samestep.scenario.load import make_case
from samestep.scenario.vocabulary import DEFAULT_CHECKS, TRAINERS
from samestep.search.explore import Discovery, Explorer, Space

#: Simplest first. PPO is left out because it mostly runs on another stack than the one that was asked for.
_DEFAULT_TRAINERS = tuple(dict.fromkeys(["causal_lm", "sft", *(name for name in TRAINERS if name != "ppo")]))


@click.command("explore")
@click.option("--budget", metavar="SECONDS", type=click.FloatRange(min=1), default=300, show_default=True)
@click.option("--trainer", "trainers", metavar="NAME", multiple=True, help="Draw only these. Repeatable.")
@click.option("--parallelism", "modes", metavar="NAME", multiple=True, help="Draw only these. Repeatable.")
@click.option("--check", "checks", metavar="NAME", multiple=True, help="Instead of the default checks. Repeatable.")
@click.option("--seed", type=int, default=0, show_default=True, help="Another seed draws other configurations.")
@click.option(
    "--output",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    callback=writable,
    help="Where scenario files are written.",
)
@launch_options
@shared_options
def command(
    budget: float,
    trainers: tuple[str, ...],
    modes: tuple[str, ...],
    checks: tuple[str, ...],
    seed: int,
    output: Path,
    json_file: Path | None,
    **shared: Any,
) -> None:
    """Draw configurations until the time is up. Each distinct failure is shrunk and written as a scenario file."""
    options = Arguments(json_file=json_file, **shared).options
    choice = options.stack
    space = Space(
        [_validated("trainer", name) for name in trainers or _DEFAULT_TRAINERS],
        [_validated("parallelism", name) for name in modes or MODES],
        _validated("checks", checks or DEFAULT_CHECKS),
    )
    console = make_console()
    found = []

    def run(case: Case) -> CaseResult:
        result = session.run_case(case)
        remark = result.findings[0].headline if result.findings else result.reason or ""
        console.print(printable(f"{result.status:<7} {case.id}  {' '.join(remark.split())[:100]}".rstrip()))
        return result

    with Session(options, plain_lines(console)) as session:
        session.target(make_case({"trainer": "causal_lm"}, Path.cwd()), choice)  # built before the clock starts
        explorer = Explorer(space, run, budget, seed)
        for discovery in explorer.discoveries():
            found.append((discovery, _write_scenario(discovery, options, output)))

    results = list(explorer.results.values())
    unwritten = Options(options.stack if choice.python else Options().stack, options.devices, options.launcher)
    for discovery, file in found:
        rerun = shlex.join(["samestep", "run", str(file), *unwritten.as_arguments()])
        console.print("\n" + printable(describe_result(discovery.result, rerun)))
    devices = " and ".join(sorted({result.devices for result in results if result.devices}))
    console.print(f"\n{len(found)} distinct failures in {len(results)} configurations on {devices or 'no'} devices")
    if json_file:
        failures = [
            {
                "file": str(file),
                "settings": d.settings,
                "finding": finding_entry(d.finding),
                "shrunk": d.is_fully_shrunk,
            }
            for d, file in found
        ]
        write_report(json_file, to_json(failures=failures, cases=[case_entry(result) for result in results]))
    if not any(result.status in ("passed", "failed") for result in results):
        raise CannotRun("no configuration could run")
    sys.exit(1 if found else 0)


def _validated(setting: str, value: Any) -> Any:
    return getattr(make_case({setting: value}, Path.cwd()).settings, setting)


def _write_scenario(discovery: Discovery, options: Options, folder: Path) -> Path:
    stack = {"packages": list(options.stack.packages), "as_of": options.stack.as_of}
    shrunk = "shrunk" if discovery.is_fully_shrunk else "shrunk until the time ran out"
    scenario = {
        "description": f"Found by samestep explore and {shrunk}. {discovery.finding.headline}",
        **discovery.settings,
        **({"stack": written} if (written := {key: value for key, value in stack.items() if value}) else {}),
    }
    text = io.StringIO()
    YAML().dump(scenario, text)
    file = next(path for number in itertools.count(1) if not (path := folder / f"explored-{number}.yaml").exists())
    write_report(file, text.getvalue())
    return file
