"""One thing that is wrong with a run."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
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

    @property
    def signature(self) -> str:
        """Identifies the finding across versions, so it holds no line number and no measured value."""
        return f"{self.check}:{self.kind}"
