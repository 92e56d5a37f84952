"""The table and the sentence with which the check of a command ends, for the terminal and for the pages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from samestep.checks.basis import Against, Basis
from samestep.engine.results import Result, not_checked_note

State = Literal["held", "failed", "known", "not checked"]
HEADER = ("phase", "reached", "check", "result", "compared with, or why not")

#: Each phase with the checks that are about it. A check that is not named here watches the whole run.
_PHASES = {
    "step": ("parity", "engagement", "oracle", "rollouts"),
    "epoch_end": ("data",),
    "evaluation": ("metrics",),
    "save": ("export",),
    "resume": ("resume",),
    "exit": ("crash", "timeout"),
}
_ENDINGS = {"crash": "the run crashed", "timeout": "the run did not end"}
_REFERENCES: dict[str, str] = {
    Against.RANKS: "the other ranks",
    Against.ONE_PROCESS: "one process",
    Against.FULL_BATCH: "one process without accumulation",
    Against.MICRO_BATCHES: "one process that takes the ranks' batches in turn",
    Against.PARTS: "a mean of each rank's batches, replayed alone",
    Against.PLAIN_DDP: "the same ranks under plain DDP",
    Against.REFERENCE_COMMAND: "the command of --reference",
    Against.DEVICES: "each rank's own GPU",
    Against.CONFIG: "what the config asks for",
    Against.DATA_SET: "the rows of the data set",
    Against.WEIGHTS: "the weights that the ranks held",
    Against.UNINTERRUPTED: "the uninterrupted run",
    Against.POLICY: "the policy, and the other samples",
    Against.TEXTBOOK: "the textbook's loss",
    Against.EARLIER_STEPS: "earlier steps",
    Against.GPU_MEMORY: "the GPUs' memory",
    Against.BASE_STACK: "the base stack",
    Against.VIRTUAL_DEVICES: "the same run on virtual GPUs",
}


@dataclass(frozen=True)
class Row:
    """One check, or a phase without any. Only the first row of a phase names it."""

    phase: str
    reached: bool | None
    check: str = ""
    state: State | None = None
    basis: str = ""

    @property
    def cells(self) -> tuple[str, str, str, str, str]:
        reached = "" if self.reached is None else "yes" if self.reached else "no"
        return self.phase, reached, self.check, self.state or "", self.basis


def table_of(result: Result) -> list[Row]:
    """Return no rows for a command that never came to be checked."""
    if result.status in ("error", "skipped") or not (result.checked or result.reached):
        return []
    names = dict.fromkeys([*result.checked, *(finding.check for finding in result.findings), *result.not_checked])
    rows = []
    for phase, own in _PHASES.items():
        checks = [name for name in own if name in names]
        rows += _rows(result, phase.replace("_", " "), phase in result.reached, checks)
    others = [name for name in names if not any(name in own for own in _PHASES.values())]
    return rows + (_rows(result, "throughout", None, others) if others else [])


def _rows(result: Result, phase: str, reached: bool | None, checks: Sequence[str]) -> list[Row]:
    rows: list[Row] = []
    for name in checks:
        state = _state(result, name)
        basis = result.not_checked[name] if state == "not checked" else _in_words(result.compared_with.get(name, ()))
        rows.append(Row("" if rows else phase, None if rows else reached, name, state, basis))
    return rows or [Row(phase, reached)]


def _state(result: Result, check: str) -> State:
    if any(finding.check == check and not finding.is_fixed for finding in result.findings):
        return "failed" if result.status == "failed" else "known"
    return "not checked" if check in result.not_checked else "held"


def _in_words(bases: Sequence[Basis]) -> str:
    def one(basis: Basis) -> str:
        reference = _REFERENCES.get(basis.against, basis.against.replace("_", " "))
        return ", ".join([reference, *([steps_in_words(basis.steps)] if basis.steps else []), *basis.ways])

    return "; ".join(map(one, bases))


def steps_in_words(steps: tuple[int, int]) -> str:
    first, last = steps
    return f"step {first}" if first == last else f"steps {first} to {last}"


def table_lines(rows: Sequence[Row]) -> list[list[str]]:
    """Return the header and the rows, with all cells but the last padded to their column."""
    lines = [HEADER, *(row.cells for row in rows)] if rows else []
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)]
    return [[*map(str.ljust, line[:-1], widths), line[-1]] for line in lines]


def notes_beside(result: Result) -> list[str]:
    """Return the notes, less those that a row of the table repeats."""
    in_table = {not_checked_note(name, reason) for name, reason in result.not_checked.items()}
    return [note for note in result.notes if note not in in_table]


def verdict(result: Result, gpus: int | None, quote: Callable[[str], str] = str) -> str:
    """Return the verdict and the next step in one sentence. `quote` marks up any text of the user's."""
    kind = {"virtual": "virtual ", "cuda": "real "}.get(result.devices or "")
    where = f" on {gpus} {kind}GPU{'s' if gpus != 1 else ''}" if gpus and kind and result.status != "error" else ""
    return f"{result.status.upper()}{where} in {result.seconds:.0f} s: {_conclusion(result, quote)}"


def _conclusion(result: Result, quote: Callable[[str], str]) -> str:
    rows = table_of(result)
    count = sum(row.state == "held" for row in rows)
    held = f"{count} check{'s' if count != 1 else ''} held"
    faults = [finding for finding in result.findings if not finding.is_fixed]
    names = dict.fromkeys(finding.check for finding in faults)
    if result.status == "failed":
        place = next((each.location for each in faults if each.location), None)
        step = f"start at {quote(place)}" if place else "`samestep explain` narrows it down"
        checks = " and ".join(quote(name) for name in names if name not in _ENDINGS)
        what = " and ".join(filter(None, [checks and f"{checks} did not hold", *map(_ENDINGS.get, names)]))
        return f"{what}; {step}, then check again."
    if result.status == "xfailed":
        return f"{held}, and only what was expected was found; drop the expectation once that is fixed."
    if result.status == "xpassed":
        return f"{quote(result.reason or '')}, but there was none; drop the expectation if that is fixed."
    if result.status != "passed":
        return quote(result.reason or "no reason was recorded")
    first = "read the notes, then " if notes_beside(result) else ""
    if "exit" not in result.reached:
        return f"{held}, but the run did not get to its end; {first}rehearse the rest or watch it when you launch."
    gap = " but was not resumed" if "save" in result.reached and "resume" not in result.reached else ""
    return f"{held}, and the run got to its end{gap}; {first}go ahead and launch it."
