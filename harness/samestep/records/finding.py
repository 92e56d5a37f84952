"""One thing that is wrong with a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Final, Literal

from samestep.records.inspection import Parting

#: The stages of a step, in their order.
Stage = Literal["data", "weights", "forward", "loss", "backward", "reduction", "clipping", "optimizer", "schedule"]
#: `run` and `reference` are the sides within one stack, and `base` and `head` those of a comparison of stacks.
Side = Literal["run", "reference", "base", "head", "both", "unknown"]


class Kind:
    """The kinds of finding that samestep itself tells apart. Others are names of operations, errors and metrics."""

    DATA: Final = "data"
    STARTING_VALUE: Final = "starting value"
    TRAINED_PARAMETERS: Final = "trained parameters"
    FROZEN_WEIGHTS: Final = "frozen weights"
    STEPS: Final = "steps"
    LEARNING_RATE: Final = "learning rate"
    LOSS: Final = "loss"
    GRADIENT: Final = "gradient"
    GRADIENT_NORM: Final = "gradient norm"
    CLIPPED_GRADIENT: Final = "clipped gradient"
    CLIPPED_GRADIENT_NORM: Final = "clipped gradient norm"
    UPDATE: Final = "update"
    RANKS: Final = "ranks"
    NOT_FINITE: Final = "not finite"
    NO_MOVEMENT: Final = "no movement"
    RANK_DIED: Final = "rank died"
    #: A difference between stacks has this before its kind, so that a search can tell it from a fault within one.
    CHANGED: Final = "changed "


@dataclass(frozen=True)
class Finding:
    """A fault that a check or the supervisor saw, with its place where that is known."""

    #: A check's name, `crash` or `timeout`.
    check: str
    #: One line.
    message: str
    #: `file:line`.
    location: str | None = None
    #: The code at `location`.
    source: str | None = None
    #: What went wrong, in words that outlast a release: an operation, a quantity or an exception type.
    kind: str = ""
    rank: int | None = None
    step: int | None = None
    #: Further lines, each a label and a text, such as ("cuda:1", "made at model.py:26").
    details: tuple[tuple[str, str], ...] = ()
    numbers: dict[str, float] = field(default_factory=dict)
    #: The code did not even load, which says nothing about how it trains.
    is_import_error: bool = False
    #: Where two runs differ: the side that is wrong, the first stage at which they part, and the first such module.
    side: Side | None = None
    stage: Stage | None = None
    module: str | None = None
    #: The function that holds `location`, where an inspection found that line.
    function: str | None = None
    parting: Parting | None = None
    #: The type of the exception behind a crash. A program that only ends with a bad status has `SystemExit`.
    error_type: str | None = None

    @property
    def is_change(self) -> bool:
        """Whether this shows only in a comparison of two stacks, or of two kinds of device."""
        return self.kind.startswith(Kind.CHANGED)

    @property
    def is_fixed(self) -> bool:
        """Whether this is a fault of the base stack, which the stack under test no longer has."""
        return self.side == "base"

    @property
    def signature(self) -> str:
        """Identifies the finding across versions, so it holds no line number and no measured value."""
        return f"{self.check}:{self.kind}"

    @property
    def headline(self) -> str:
        """The check and the message, with the step and the rank, on one line."""
        moment = [
            f"{word} {number}" for word, number in (("step", self.step), ("rank", self.rank)) if number is not None
        ]
        return f"{self.check}: {self.message}" + (f" ({', '.join(moment)})" if moment else "")
