"""How a further run is given the weights and the inputs of a recording."""

from __future__ import annotations

from dataclasses import dataclass, field

from samestep.records.recording import Framework


@dataclass(frozen=True)
class Feed:
    """The batches that take the place of one iteration over a loader."""

    #: Each batch is made of the recorded batches of these names.
    batches: list[list[str]]
    exhausted: bool
    #: The position of the iteration among all that the process begins.
    ordinal: int


@dataclass(frozen=True)
class Dealing:
    """How one process is given the inputs of several ranks."""

    #: Each replica is a list of the ranks that were given the same rows.
    replicas: list[list[int]]
    #: The process takes its micro-batches from these in turn. Each names the replicas whose inputs are joined.
    turns: list[list[int]]
    #: A step's micro-batches come as one.
    is_merged: bool = False
    #: Each recorded batch is cut into as many pieces as there are turns, as nn.DataParallel cut it.
    is_scattered: bool = False

    @property
    def joins(self) -> bool:
        return self.is_merged or len(self.turns[0]) > 1


@dataclass(frozen=True)
class Replay:
    """Runs a workload again, on the weights and the rows of its recording."""

    #: The folder of the recording.
    source: str
    #: The number of steps, counted over all optimizers.
    steps: int
    #: By rank, the batches of its loaders. With an empty list, ranks keep their own data.
    feeds: list[list[Feed]]
    #: By rank, the recorded rank whose inputs it gets, if that is another.
    ranks: list[int] = field(default_factory=list)
    #: The recorded rows are collated afresh. Otherwise each batch comes as it was, with its random state.
    collates: bool = False
    #: For one process, the inputs of which ranks it gets. With None, each rank gets its own.
    dealing: Dealing | None = None
    lengths: dict[str, int] = field(default_factory=dict)
    in_fp32: bool = False
    #: Of the ranks that a launcher starts, the first runs as a world of one, and the others end at once.
    first_rank_only: bool = False
    #: That rank still sees the GPUs of the others.
    sees_all_gpus: bool = False
    #: By rank, the number of rows by which its samples are moved on, so that no two ranks have the same.
    sample_shifts: list[int] = field(default_factory=list)
    #: By rank, step and micro-batch, a factor for each loss.
    loss_factors: list[list[list[float]]] = field(default_factory=list)
    #: Optimizers are handed the recorded gradient times this, so that their updates can be compared.
    gradient_factor: float = 1.0
    #: Each step draws other random numbers than it would, to show whether any of them matter.
    reseeds: bool = False
    #: Every step starts from the weights of the first.
    holds_weights: bool = False
    #: The framework whose settings are replaced by the following ones.
    framework: Framework | None = None
    unsharded: bool = False
    accumulation: int = 1
    planned_steps: int | None = None
    #: A Trainer's batch holds the rows of this many recorded ones.
    batch_factor: int = 1


def batch_name(rank: int, ordinal: int, index: int) -> str:
    return f"batch-{rank}-{ordinal}-{index}"
