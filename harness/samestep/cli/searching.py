"""What `bisect`, `scan` and `probe` share: their subject, and how they show progress."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import click
from packaging.utils import InvalidName, canonicalize_name

from samestep.cli.options import (
    Arguments,
    Function,
    command_options,
    launch_options,
    selection_options,
    shared_options,
    together,
)
from samestep.engine.session import Session
from samestep.errors import UsageError
from samestep.progress import Progress
from samestep.report.search import short
from samestep.report.terminal import make_console
from samestep.report.text import printable
from samestep.scenario.selection import select
from samestep.scenario.vocabulary import USAGE_CHECKS
from samestep.search.candidates import Line
from samestep.search.following import following
from samestep.search.probe import Probe
from samestep.search.prober import Prober
from samestep.search.subjects import Cases, Subject, UnalteredCommand

_STYLES = {"good": "green", "bad": "bold red", "unknown": "yellow"}


subject_options: Callable[[Function], Function] = together(
    click.argument("files", metavar="[FILE]... [-- COMMAND...]", nargs=-1),
    click.option(
        "--signature", metavar="SIG", help="Follow findings whose signature starts so, such as placement:div."
    ),
    command_options(),
    click.option(
        "--check", "checks_command", is_flag=True, help="Run the command as `check` does, not as `exec` does."
    ),
    selection_options,
    launch_options,
    shared_options,
)


@dataclass(frozen=True, kw_only=True)
class SearchArguments(Arguments):
    """The values of `subject_options`."""

    signature: str | None
    checks_command: bool

    @property
    def runs_unaltered(self) -> bool:
        """A command runs as it is, unless the call asks for something that only a checked one has."""
        is_silent = (self.signature or "").startswith(
            ("parity", "data", "metrics", "files", "export", "resume", "rollouts", "fit", *USAGE_CHECKS)
        )
        options = self.steps, self.full_size, self.checks, self.allow_host, self.map, self.reference, self.resume
        is_checked = self.checks_command or any(options)
        return bool(self.words) and not (is_checked or is_silent)


class ShownSearch:
    """The session and the subject of one search, with its progress in the terminal."""

    def __init__(self, arguments: SearchArguments, *, numbers: bool = False) -> None:
        if bool(arguments.files) == bool(arguments.words):
            raise UsageError("give either a scenario or, after --, a command")
        self._console = make_console()
        self._last_probe = time.monotonic()
        self.session = Session(arguments.options, self._notify)
        cases = [] if arguments.runs_unaltered else select(arguments.every_case(), arguments.expression, arguments.ids)
        cases = following(cases, arguments.signature, numbers=numbers)
        #: Whether the finding that is followed shows only against another stack.
        self.needs_base = any(case.compares for case in cases)
        self.subject: Subject = (
            UnalteredCommand(self.session, arguments.words, arguments.gpus or 2, arguments.timeout or 1800)
            if arguments.runs_unaltered
            else Cases(self.session, cases)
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
