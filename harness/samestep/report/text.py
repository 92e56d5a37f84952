"""Results and findings as plain text, shared by the terminal, pytest and JUnit."""

from __future__ import annotations

import math
import re
import shlex
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path

from samestep.credentials import hide, hide_within
from samestep.engine.options import Options
from samestep.engine.results import CaseResult, Comparison, not_checked_note
from samestep.records.finding import Finding
from samestep.records.timeline import Milestone
from samestep.report.table import notes_beside, table_lines, table_of
from samestep.scenario.case import Case
from samestep.scenario.selection import searched_text
from samestep.scenario.settings import COMMAND_OPTIONS
from samestep.stacks.stack import PackageChanges

#: Holding each case against all others takes quadratic time, so a larger run names its cases with `--case`.
_MOST_SIBLINGS_SEARCHED = 200
#: Control characters, marks that reorder text, and what UTF-8 cannot hold. Tabs and newlines stay.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str, mark: str = "?") -> str:
    return _UNPRINTABLE.sub(mark, text)


def finding_rows(finding: Finding) -> list[tuple[str, str]]:
    """The labelled lines under a finding's headline."""
    at = [("at", f"{finding.location}   {finding.source or ''}".rstrip())] if finding.location else []
    stage = [("stage", finding.stage + (f", in {finding.module}" if finding.module else ""))] if finding.stage else []
    why = [row for row in finding.details if row[0] == "why"]
    return [*at, *why, *stage, *(row for row in finding.details if row not in why)]


def labelled(rows: Sequence[tuple[str, str]]) -> list[str]:
    return [f"  {label:<7} {text}" for label, text in rows]


def describe_changes(changes: PackageChanges) -> str:
    return ", ".join(f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in changes.items())


def describe_gaps(comparison: Comparison) -> str:
    gaps = comparison.largest_gaps.items()
    return ", ".join(f"{name} {f'{gap:.1e}' if math.isfinite(gap) else 'not finite'}" for name, gap in gaps)


def scope_rows(checked: Sequence[str], not_checked: Mapping[str, str], changed: Sequence[str]) -> list[tuple[str, str]]:
    """The labelled lines that say what a verdict rests on."""
    return [
        *([("checked", ", ".join(checked))] if checked else []),
        *(("note", not_checked_note(name, reason)) for name, reason in not_checked.items()),
        *(("changed", sentence) for sentence in changed),
    ]


def describe_reach(reached: Sequence[str]) -> str:
    words = {name: name.replace("_", " ") for name in typing.get_args(Milestone)}
    others = ", ".join(word for name, word in words.items() if name not in reached)
    return ", ".join(words.get(name, name) for name in reached) + (f"; not reached: {others}" if others else "")


def finding_lines(result: CaseResult, lead: str) -> list[str]:
    """The findings and the gaps of a case. `lead` stands before the first headline."""
    lines: list[str] = []
    told: list[tuple[str, str]] = []
    for finding in result.findings:
        lines += labelled([("and", finding.headline)]) if lines else [lead + finding.headline]
        # The findings of one difference share their cause.
        rows = [row for row in finding_rows(finding) if not (finding.stage and row in told and row[0] != "also")]
        lines += labelled(rows)
        told += rows
    if result.comparison and result.comparison.largest_gaps:
        lines += labelled([("gaps", describe_gaps(result.comparison))])
    return lines


def describe_result(result: CaseResult, rerun: str | None) -> str:
    lead = f"{result.status.upper()} {result.case.id}  "
    lines = [*([] if result.findings else [(lead + (result.reason or "")).rstrip()]), *finding_lines(result, lead)]
    # The user of a command did not choose what is checked.
    table = table_lines(table_of(result)) if result.case.settings.command else []
    notes = notes_beside(result) if table else result.notes
    lines += labelled(
        [("note", note) for note in (*notes, *([result.reason] if result.reason and result.findings else []))]
    )
    lines += [f"  {''.join(cells)}".rstrip() for cells in table]
    ending = {"logs": result.logs, "rerun": rerun, "next": next_command(rerun) if result.status == "failed" else None}
    lines += labelled([(label, str(text)) for label, text in ending.items() if text])
    return printable(hide("\n".join(lines)))


def next_command(rerun: str | None) -> str | None:
    """What to run after a failure: `explain` or, where two stacks were compared, the search for what changed."""
    program, _, rest = (rerun or "").partition(" ")
    command, _, arguments = rest.partition(" ")
    following = {"run": "explain", "check": "explain", "compare": "nightly"}.get(command)
    return following and f"{program} {following} {arguments.replace('--devices both', '--devices cuda', 1)}"


def command_arguments(case: Case) -> list[str]:
    """The end of a call that checks the case's command."""
    settings, words = case.settings, []
    for name in (name for name in COMMAND_OPTIONS if name == "gpus" or name in settings.model_fields_set):
        option, value = f"--{name.replace('_', '-')}", getattr(settings, name)
        if isinstance(value, bool):
            words += [option] if value else []
        elif name in ("checks", "reference", "resume") and value:
            words += [option, ",".join(value) if name == "checks" else _one_argument(value)]
        else:
            values = value if isinstance(value, tuple) else [f"{value:g}" if isinstance(value, float) else value]
            words += [word for each in values if each is not None for word in (option, str(each))]
    expected = [word for each in case.expectations for word in ("--expect", each.signature or each.check)]
    return [*words, *expected, "--", *(settings.command or ())]


def shell_line(words: Sequence[str]) -> str:
    return shlex.join(hide_within(list(words)))


def _one_argument(words: Sequence[str]) -> str:
    """samestep splits this line itself and expands nothing, so only spaces and quotes need quoting in it."""
    return " ".join(
        word if re.fullmatch(r"[^\s'\"\\]+", word) else shlex.quote(word) for word in hide_within(list(words))
    )


def rerun_command(
    case: Case, siblings: Sequence[Case], options: Options, command: Sequence[str] = ("run",)
) -> str | None:
    """Return the command that runs this case alone.

    `-k` takes any part of an id, so it is used only if it matches none of the `siblings`, selected or not.
    """
    if case.file is None:
        if not case.settings.command:
            return None
        subcommand = ["check" if word == "run" else word for word in command]
        return shell_line(["samestep", *subcommand, *options.as_arguments(), *command_arguments(case)])
    is_unique = len(siblings) <= _MOST_SIBLINGS_SEARCHED and (
        sum(case.id.lower() in searched_text(other) for other in siblings if other.file == case.file) == 1
    )
    file = case.file.absolute()
    shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
    return shell_line(
        ["samestep", *command, str(shown), "-k" if is_unique else "--case", case.id, *options.as_arguments()]
    )
