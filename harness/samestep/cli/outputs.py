"""The files that reports are written to."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from samestep.errors import CannotRun, UsageError
from samestep.report.grid import STATUSES
from samestep.report.json_report import is_report

#: A file, or None if it was not asked for, and the function that makes its text.
Output = tuple[Path | None, Callable[[], str]]

_REPORT_PARAMETERS = ("json_file", "junit_file", "html_file", "markdown_file")
#: How the JUnit file, the Markdown and the HTML page begin.
_REPORT_START = re.compile(
    r'\s*(<testsuites>\s*<testsuite name="samestep"'
    rf"|## samestep(: (\d+ ({'|'.join(STATUSES)})|Incomplete: |no cases)| (bisect|scan|probe|nightly)\b)"
    rf"|## samestep check: ({'|'.join(STATUSES)})\n"
    r"|<!doctype html>.*<title>samestep: |\Z)".encode(),
    re.DOTALL,
)


def writable(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Refuses now what would otherwise fail after the whole run."""
    if path is not None:
        try:
            nearest = next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())
            path.resolve()
        except (OSError, RuntimeError) as error:  # a name that is too long, or a loop of links
            raise UsageError(f"{option.opts[0]}: cannot write to {path}: {error}") from None
        if not os.access(nearest, os.W_OK) or (nearest != path.absolute() and not nearest.is_dir()):
            raise UsageError(f"{option.opts[0]}: cannot write to {path}")
    return path


def report_file(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Also refuses a file whose contents would be lost, such as the first scenario in `--json a.yaml b.yaml`."""
    if writable(context, option, path) is None or path is None or is_stream(path):
        return path
    if path.exists() and not holds_report(path):
        raise UsageError(f"{option.opts[0]}: {path} is not a report of samestep; name another file, or remove it first")
    if path.resolve() in (other.resolve() for other in _report_files(context.params)):
        raise UsageError(f"{option.opts[0]}: another report is written to {path} already")
    return path


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe or a device. /dev/stdout counts even while it leads to a file."""
    is_descriptor = re.fullmatch(r"/dev(/fd)?|/proc/.+/fd", str(path.parent.resolve())) is not None
    return path.exists() and (is_descriptor or not path.is_file())


def remove_earlier_reports(command: click.Command, arguments: Sequence[str]) -> None:
    """Remove the reports that a call is going to replace, before anything can go wrong with the call itself."""
    own = list(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    if {"-h", "--help"} & set(own):
        return
    lenient = {"allow_interspersed_args": True} if "--" in arguments else {}
    given = command.make_context(None, own, None, resilient_parsing=True, ignore_unknown_options=True, **lenient).params
    inputs = {Path(file).resolve() for file in given.get("files") or ()}
    for path in _report_files(given):
        if path.is_file() and not is_stream(path) and path.resolve() not in inputs and holds_report(path):
            with contextlib.suppress(OSError):  # in a folder that cannot be changed, the file stays, but is empty
                was_empty = not path.stat().st_size  # someone made it to be filled, as GitHub does a job's summary
                path.write_bytes(b"")
                if not (was_empty or path.is_symlink()):
                    path.unlink()


def write_report(path: Path, text: str, *, append: bool = False) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if append or is_stream(path) else "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise CannotRun(f"cannot write {path}: {error.strerror}") from None


def write_all(outputs: Iterable[Output]) -> None:
    """Write every file that can be written, and then raise for those that could not."""
    problems = []
    for path, text in outputs:
        try:
            if path:
                write_report(path, text())
        except Exception as error:
            problems.append(str(error) if isinstance(error, CannotRun) else f"cannot make {path}: {error!r}")
    if problems:
        raise CannotRun("; ".join(problems))


def from_json(
    text: Callable[[], str], json_file: Path | None, html_file: Path | None, markdown_file: Path | None
) -> list[Output]:
    """The JSON, and the pages that are made from it. Their modules are slow to import, and often not needed."""

    def html() -> str:
        from samestep.report.html import html_page

        return html_page(json.loads(text()))

    def markdown() -> str:
        from samestep.report.markdown import markdown_page

        return markdown_page(json.loads(text()))

    return [(json_file, text), (markdown_file, markdown), (html_file, html)]


def _report_files(parameters: Mapping[str, Any]) -> list[Path]:
    return [path for name in _REPORT_PARAMETERS if isinstance(path := parameters.get(name), Path)]


def holds_report(path: Path) -> bool:
    """Whether the file is empty, or is a report of samestep's."""
    with contextlib.suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        start = file.read(1024)
        if re.match(rb'\s*\{\s*"schema"', start):
            return is_report(json.loads(start + file.read()))
        return bool(_REPORT_START.match(start))
    return False
