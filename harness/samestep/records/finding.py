"""One thing that is wrong with a run."""

from __future__ import annotations

from dataclasses import dataclass, field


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
