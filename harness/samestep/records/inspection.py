"""What a rank records in a further run whose only purpose is to explain a finding."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

#: An inspection for `nan` also looks at the result of every operation, which is several times slower.
Purpose = Literal["numbers", "nan"]


@dataclass(frozen=True)
class Place:
    """One line of the user's or a library's code."""

    location: str
    function: str
    source: str | None = None

    @property
    def is_own(self) -> bool:
        """Whether the line lies outside the installed packages."""
        return self.location.startswith("/")


@dataclass(frozen=True)
class Factor:
    """One of the last, scalar operations that made a loss, as the number that it multiplies by."""

    #: A `count` is a divisor that was computed as a tensor, such as a number of tokens. A `mean` has no value here.
    kind: Literal["constant", "count", "mean"]
    value: float | None
    #: None in samestep's own textbook implementation.
    place: Place | None
    #: Where a count was made. Only virtual devices know that.
    origin: Place | None = None


CallKind = Literal[
    "backward",
    "scales in backward",
    "scales after backward",
    "scales a number",
    "sums over ranks",
    "rounds to 16 bits",
    "writes weights",
    "makes NaN",
    "clips",
    "steps a scheduler",
    "replaces the reduction",
    "skips the reduction",
    "bypasses DDP",
]


@dataclass(frozen=True)
class Call:
    """Something that a line did to the gradient, the weights or a logged number."""

    kind: CallKind
    place: Place
    value: float | None = None


@dataclass
class ModuleSums:
    """Sums over those positions of a module's outputs that got a gradient.

    Padding gets none, so the sums do not depend on how a step's rows were dealt out to ranks and micro-batches.
    """

    positions: int = 0
    output_squares: float = 0.0
    gradient_squares: float = 0.0


@dataclass
class InspectedStep:
    """What one rank did on the way to one optimizer step."""

    #: By name, in the order in which the modules' forward passes ended.
    modules: dict[str, ModuleSums] = field(default_factory=dict)
    #: Those of the first micro-batch's loss, the newest first.
    factors: list[Factor] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    backward_passes: int = 0
    scheduler_steps: int = 0
    #: The module that was running when a NaN was made in the forward pass, and whether it was made in backward.
    nan_module: str | None = None
    nan_in_backward: bool = False


@dataclass(frozen=True)
class ModuleGap:
    """By what share the norms of one module's outputs, and of their gradients, differ between two sides."""

    name: str
    forward: float | None
    backward: float | None


@dataclass(frozen=True)
class Parting:
    """What a report draws of the place where two sides part."""

    #: The names of the two sides, and the factors of each one's loss. The side that is held to be wrong comes first.
    sides: tuple[str, ...]
    factors: tuple[tuple[Factor, ...], ...]
    modules: tuple[ModuleGap, ...]
    #: The share below which a module's gap is noise.
    bound: float | None
