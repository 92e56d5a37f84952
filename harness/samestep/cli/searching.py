"""What `bisect`, `scan` and `probe` share: their subject, and how they show progress."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import click
from packaging.utils import InvalidName, canonicalize_name

from samestep.cli.options import Arguments, Function, launch_options, selection_options, shared_options, together
from samestep.engine.session import Session
from samestep.errors import UsageError
from samestep.progress import Progress
from samestep.report.search import short
from samestep.report.terminal import make_console, printable
from samestep.scenario.load import load_cases
from samestep.scenario.selection import select
from samestep.search.candidates import Line
from samestep.search.probe import Probe
from samestep.search.prober import Prober
from samestep.search.subjects import Cases, Subject, UnalteredCommand

_STYLES = {"good": "green", "bad": "bold red", "unknown": "yellow"}


class SubjectCommand(click.Command):
    """Takes scenario files or, after `--`, a command. click alone would not tell the two apart."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["words"] = tuple(args[split + 1 :])
        return rest


subject_options: Callable[[Function], Function] = together(
    click.argument("files", metavar="[FILE]... [-- COMMAND...]", nargs=-1),
    click.option(
        "--signature", metavar="SIG", help="Follow findings whose signature starts so, such as placement:div."
    ),
    click.option("--gpus", metavar="N", type=click.IntRange(1, 16), default=2, help="For a command; default 2."),
    click.option("--timeout", metavar="SECONDS", type=click.FloatRange(min=1), default=1800, help="For a command."),
    selection_options,
    launch_options,
    shared_options,
)


@dataclass(frozen=True, kw_only=True)
class SearchArguments(Arguments):
    """The values of `subject_options`."""

    words: tuple[str, ...]
    signature: str | None
    gpus: int
    timeout: float


class ShownSearch:
    """The session and the subject of one search, with its progress in the terminal."""

    def __init__(self, arguments: SearchArguments) -> None:
        if bool(arguments.files) == bool(arguments.words):
            raise UsageError("give either a scenario or, after --, a command")
        self._console = make_console()
        self._last_probe = time.monotonic()
        self.session = Session(arguments.options, self._notify)
        self.subject: Subject = (
            UnalteredCommand(self.session, arguments.words, arguments.gpus, arguments.timeout)
            if arguments.words
            else Cases(self.session, select(load_cases(arguments.files), arguments.expression, arguments.ids))
        )

    def prober(self, line: Line) -> Prober:
        options = self.session.options
        return Prober(self.subject, line, options.stack, self._notify, resume=options.use_stored)

    def show_probe(self, probe: Probe, in_question: int) -> None:
        seconds, self._last_probe = time.monotonic() - self._last_probe, time.monotonic()
        self._console.print(f"{probe.verdict:<7}", style=_STYLES[probe.verdict], end=" ")
        line = f"{short(probe.version)}  ({seconds:.0f} s, {in_question} in question)  {probe.story}"
        self._console.print(printable(line.rstrip()))

    def conclude(self, text: str) -> None:
        self._console.print("\n" + printable(text))

    def _notify(self, progress: Progress) -> None:
        if progress.activity in ("searching", "waiting", "downloading"):  # the rest would drown the probes
            self._console.print(printable(progress.text), style="dim")


def package_option(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    try:
        return name and canonicalize_name(name, validate=True)
    except InvalidName:
        raise UsageError(f"--package: {name!r} is not a package name") from None
