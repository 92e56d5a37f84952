"""Options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from samestep.errors import CannotRun, UsageError
from samestep.scenario.vocabulary import DEVICES, LAUNCHERS

Function = TypeVar("Function", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def writable(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Refuses now what would otherwise fail after the whole run."""
    if path is not None:
        nearest = next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())
        if not os.access(nearest, os.W_OK) or (nearest != path.absolute() and not nearest.is_dir()):
            raise UsageError(f"{option.opts[0]}: cannot write to {path}")
    return path


def report_option(name: str, what: str) -> Callable[[Function], Function]:
    kind = click.Path(dir_okay=False, path_type=Path)
    return click.option(f"--{name}", f"{name}_file", type=kind, callback=writable, help=f"Write {what} here.")


def write_report(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CannotRun(f"cannot write {path}: {error.strerror}") from None


selection_options = together(
    click.option("-k", "expression", metavar="EXPR", help="Only cases whose id matches, as in pytest."),
    click.option("--case", "ids", metavar="ID", multiple=True, help="Only the case with exactly this id. Repeatable."),
)

shared_options = together(
    click.option(
        "--with", "requirements", metavar="REQ", multiple=True, help="A pin, git URL or checkout. Repeatable."
    ),
    click.option("--as-of", metavar="DATE", help="Resolve the other packages as of this day."),
    click.option("--python", metavar="PATH", help="Test an existing environment as it is."),
    click.option("--devices", type=click.Choice(DEVICES, case_sensitive=False), default="auto", show_default=True),
    report_option("json", "the results as JSON"),
)

launch_options = together(
    click.option("--launcher", type=click.Choice(LAUNCHERS, case_sensitive=False), default="warm", show_default=True),
    click.option("--no-cache", is_flag=True, help="Ignore stored results. Stacks are still reused."),
)
