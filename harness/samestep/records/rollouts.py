"""What was sampled in a run, by which weights, and what its ranks did with the samples."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from samestep.records import codec

#: A line of code: its `file:line`, and its text.
Place = tuple[str, str | None]


@dataclass(frozen=True)
class Completion:
    """One sampled sequence."""

    prompt: list[int]
    tokens: list[int]
    #: Where an engine made it: each token's log-probability as it was sampled, and as its caller was told.
    sampled: list[float] = field(default_factory=list)
    reported: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Origin:
    """How a tensor of an engine came by its values."""

    #: What ends the sentence "It was ...".
    how: str
    place: Place
    dtype: str = "float32"


@dataclass(frozen=True)
class Generation:
    """One call of an engine or of `generate`, or the first draw of a step from a copy of the policy."""

    time: float
    #: The ranks that made this call together. A server has none.
    ranks: list[int]
    #: Its place among the calls of its sampler.
    number: int
    place: Place
    completions: list[Completion] = field(default_factory=list)
    #: Names the file with the sketches of the sampler's weights. It is None where the policy itself sampled.
    weights: str | None = None
    #: The same for the weights that the sampler began with.
    first_weights: str | None = None
    origins: dict[str, Origin] = field(default_factory=dict)
    #: The line that chose which log-probabilities an engine reports.
    engine_place: Place | None = None


@dataclass(frozen=True)
class Scored:
    """A completion as the reward functions got it."""

    tokens: list[int]
    #: A fingerprint of the prompt that they were given with it.
    prompt: int
    #: By function, with the sign of its weight. None where one abstained.
    rewards: list[float | None]


@dataclass
class PolicyLog:
    """One rank's side. The weights after each update lie beside it, under `version_name`."""

    rank: int = 0
    #: When each update had ended.
    updated_at: list[float] = field(default_factory=list)
    #: The type of each weight of the trained models.
    dtypes: dict[str, str] = field(default_factory=dict)
    #: For each layer with an adapter: its factor, its rank, and whether its weight is transposed. None if not LoRA's.
    adapters: dict[str, tuple[float, int, bool] | None] = field(default_factory=dict)
    #: The number of updates by which a setting lets a sampler lag, or None if nothing says.
    allowed_lag: int | None = None
    #: The rows of tokens that were trained on.
    rows: list[list[int]] = field(default_factory=list)
    #: The first number of each list of them that the loop made a tensor of.
    numbers: list[float] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    #: Completions, each with the advantage that it had in the loss.
    advantages: list[tuple[list[int], float]] = field(default_factory=list)
    reward_place: Place | None = None


def folder_in(recording: Path) -> Path:
    """It exists once anything in the run has sampled."""
    return recording / "rollouts"


def version_name(rank: int, version: int) -> str:
    return f"policy-{rank}-{version}"


def read_generations(recording: Path) -> list[Generation]:
    found = (codec.read(Generation, file) for file in folder_in(recording).glob("generation-*.json"))
    return sorted(found, key=lambda each: (each.number, each.ranks, each.time))


def read_policy_logs(recording: Path) -> list[PolicyLog]:
    logs = (codec.read(PolicyLog, file) for file in folder_in(recording).glob("rank-*.json"))
    return sorted(logs, key=lambda log: log.rank)
