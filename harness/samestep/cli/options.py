"""Options that several commands share."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import click

from samestep.cli.outputs import Output, from_json, report_file, write_all
from samestep.engine.options import Options
from samestep.errors import UsageError
from samestep.report.text import printable
from samestep.scenario.case import Case
from samestep.scenario.load import expectation_of, load_cases, make_case
from samestep.scenario.settings import COMMAND_OPTIONS, MAX_RANKS
from samestep.scenario.sizes import as_size
from samestep.scenario.vocabulary import DEVICES, LAUNCHERS

Function = TypeVar("Function", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def warn(text: str) -> None:
    click.echo(f"warning: {printable(text)}", err=True)


def report_option(name: str, what: str) -> Callable[[Function], Function]:
    kind = click.Path(dir_okay=False, path_type=Path)
    return click.option(f"--{name}", f"{name}_file", type=kind, callback=report_file, help=f"Write {what} here.")


def _shard(context: click.Context, option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    parts = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise UsageError(f"--shard: expected I/N with I from 1 to N, such as 1/4, not {text!r}")
    return int(parts[1]), int(parts[2])


shard_option = click.option("--shard", metavar="I/N", callback=_shard, help="Only every Nth case, from the Ith on.")

gpu_memory_option = click.option(
    "--gpu-memory",
    metavar="SIZE",
    type=as_size,
    help="Also check whether the job, at its full size, fits GPUs of this size, such as 80GiB.",
)

page_options = together(
    report_option("html", "the results as one offline HTML page"),
    report_option("markdown", "the results as Markdown"),
)

selection_options = together(
    click.option("-k", "expression", metavar="EXPR", help="Only cases whose id matches, as in pytest."),
    click.option("--case", "ids", metavar="ID", multiple=True, help="Only the case with exactly this id. Repeatable."),
)


def shared_options_with(devices: Sequence[str]) -> Callable[[Function], Function]:
    return together(
        click.option(
            "--with",
            "requirements",
            metavar="REQ",
            multiple=True,
            help="A pin, git URL, checkout or requirements file. Repeatable.",
        ),
        click.option("--as-of", metavar="DATE", help="Resolve the other packages as of this day."),
        click.option("--python", metavar="PATH", help="Test an existing environment as it is."),
        click.option("--devices", type=click.Choice(devices, case_sensitive=False), default="auto", show_default=True),
        report_option("json", "the results as JSON"),
    )


shared_options = shared_options_with(DEVICES)

verbose_option = click.option("-v", "--verbose", is_flag=True, help="Also list what samestep altered in a run.")

unconfined_option = click.option("--unconfined", is_flag=True, help="Run checked commands without a sandbox.")

launch_options = together(
    unconfined_option,
    click.option("--launcher", type=click.Choice(LAUNCHERS, case_sensitive=False), default="warm", show_default=True),
    click.option("--no-cache", is_flag=True, help="Ignore stored results. Stacks are still reused."),
)


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """The values of the options that the commands which run cases share."""

    requirements: tuple[str, ...]
    as_of: str | None
    python: str | None
    devices: str
    json_file: Path | None
    launcher: str = "warm"
    no_cache: bool = False
    html_file: Path | None = None
    markdown_file: Path | None = None
    files: tuple[str, ...] = ()
    expression: str | None = None
    ids: tuple[str, ...] = ()
    #: A command in place of scenario files, and the values of `command_options`.
    words: tuple[str, ...] = ()
    gpus: int | None = None
    steps: int | None = None
    full_size: bool = False
    timeout: float | None = None
    gpu_memory: str | None = None
    checks: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
    map: tuple[str, ...] = ()
    expect: tuple[str, ...] = ()
    reference: str | None = None
    resume: str | None = None
    unconfined: bool = False

    @property
    def command_settings(self) -> dict[str, Any]:
        """The settings that the options give a command."""
        return {name: value for name in COMMAND_OPTIONS if (value := getattr(self, name))}

    def every_case(self) -> list[Case]:
        """The cases of the files, or the one case that checks the command."""
        if not self.words:
            return load_cases(self.files, warn)
        if self.files:
            raise UsageError("give either a scenario or, after --, a command")
        case = make_case({"command": self.words, **self.command_settings}, Path.cwd())
        return [replace(case, expectations=tuple(map(expectation_of, self.expect)))]

    @functools.cached_property
    def options(self) -> Options:
        stack = self.requirements, self.as_of, self.python
        return Options.parse(*stack, self.devices, self.launcher, not self.no_cache, self.unconfined)

    def outputs(self, json: Callable[[], str]) -> list[Output]:
        return from_json(json, self.json_file, self.html_file, self.markdown_file)

    def write_reports(self, json: str) -> None:
        write_all(self.outputs(lambda: json))


class TakesCommand(click.Command):
    """Takes scenario files or, after `--`, a command. click alone would not tell the two apart."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["words"] = tuple(args[split + 1 :])
        if not ctx.resilient_parsing and any(str(name).endswith(".py") for name in ctx.params.get("files") or ()):
            raise UsageError("a Python file is no scenario; to test a command, write it after --")
        return rest


def _names(context: click.Context, option: click.Parameter, lists: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name for text in lists for name in text.replace(",", " ").split()))
    if lists and not names:
        raise UsageError("--checks: expected names such as placement,parity")
    return names


def command_options(*, gpus_required: bool = False) -> Callable[[Function], Function]:
    gpus = "The number of GPUs." if gpus_required else "The number of GPUs of a command. [default: 2]"
    return together(
        click.option("--gpus", metavar="N", type=click.IntRange(1, MAX_RANKS), required=gpus_required, help=gpus),
        click.option(
            "--steps",
            metavar="N",
            type=click.IntRange(1, 1000),
            help="Compare this many optimizer steps with one process. [default: 3]",
        ),
        click.option("--full-size", is_flag=True, help="Do not shrink the command's models."),
        click.option(
            "--timeout",
            metavar="SECONDS",
            type=click.FloatRange(min=1),
            help="For each run of the command. [default: 1800]",
        ),
        click.option(
            "--checks",
            metavar="A,B",
            multiple=True,
            callback=_names,
            help="Apply only these checks to the command. Each of them must apply.",
        ),
        click.option("--reference", metavar="'COMMAND'", help="The command for one GPU that yours should equal."),
        click.option("--resume", metavar="'WORDS'", help="The words that make the command resume from {checkpoint}."),
        click.option(
            "--expect", metavar="SIGNATURE", multiple=True, help="A known finding of the command. Repeatable."
        ),
        click.option(
            "--map", metavar="PATH=LOCAL", multiple=True, help="Show the command LOCAL at a cluster's PATH. Repeatable."
        ),
        click.option(
            "--allow-host", metavar="HOST", multiple=True, help="Let the command reach this host. Repeatable."
        ),
    )
