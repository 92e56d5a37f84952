"""What `bisect`, `scan` and `probe` share: their subject, and how they show progress."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from packaging.utils import InvalidName, canonicalize_name

from samestep.cli.options import Function, launch_options, selection_options, shared_options, together
from samestep.engine.engine import Engine
from samestep.engine.options import Options, stack_choice
from samestep.errors import UsageError
from samestep.report.search import probe_story, short
from samestep.report.terminal import make_console, printable
from samestep.scenario.load import load_cases
from samestep.scenario.selection import select
from samestep.search.candidates import Line
from samestep.search.probe import Probe
from samestep.search.prober import Prober
from samestep.search.subjects import Cases, Command, Subject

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


@dataclass(frozen=True)
class Call:
    """The values of `subject_options`."""

    files: tuple[str, ...]
    words: tuple[str, ...]
    signature: str | None
    gpus: int
    timeout: float
    expression: str | None
    ids: tuple[str, ...]
    launcher: str
    no_cache: bool
    requirements: tuple[str, ...]
    as_of: str | None
    python: str | None
    devices: str
    json_file: Path | None
    html_file: Path | None = None
    markdown_file: Path | None = None


class Session:
    def __init__(self, call: Call) -> None:
        if bool(call.files) == bool(call.words):
            raise UsageError("give either a scenario or, after --, a command")
        self._call = call
        self._console = make_console()
        self._last_probe = time.monotonic()
        choice = stack_choice(call.requirements, call.as_of, call.python)
        self.engine = Engine(Options(choice, call.devices, call.launcher, not call.no_cache), self._notify_of_stacks)
        self.subject: Subject = (
            Command(call.words, call.gpus, call.devices, call.timeout, self.engine.stacks)
            if call.words
            else Cases(self.engine, select(load_cases(call.files), call.expression, call.ids))
        )

    def prober(self, line: Line) -> Prober:
        return Prober(self.subject, line, self.engine.options.stack, self.notify, resume=not self._call.no_cache)

    def notify(self, message: str) -> None:
        self._console.print(printable(message), style="dim")

    def show_probe(self, probe: Probe, in_question: int) -> None:
        seconds, self._last_probe = time.monotonic() - self._last_probe, time.monotonic()
        self._console.print(f"{probe.verdict:<7}", style=_STYLES[probe.verdict], end=" ")
        line = f"{short(probe.version)}  ({seconds:.0f} s, {in_question} in question)  {probe_story(probe)}"
        self._console.print(printable(line.rstrip()))

    def conclude(self, text: str) -> None:
        self._console.print("\n" + printable(text))

    def _notify_of_stacks(self, message: str) -> None:
        if message.startswith(("waiting", "  Downloading")):  # the rest would drown the probes
            self.notify(message)


@contextlib.contextmanager
def search_session(options: dict[str, Any]) -> Iterator[tuple[Call, Session]]:
    call = Call(**options)
    session = Session(call)
    with session.engine:
        yield call, session


def package_option(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    try:
        return name and canonicalize_name(name, validate=True)
    except InvalidName:
        raise UsageError(f"--package: {name!r} is not a package name") from None
