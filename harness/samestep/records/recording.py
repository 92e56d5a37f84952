"""What is recorded of a user's command besides its tensors, and how a further run replays that recording."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class MicroBatch:
    """One backward pass, and the forward pass that led to it."""

    #: None where the backward pass began at something other than one number, as in a pipeline's earlier stages.
    loss: float | None
    #: The product of all that the loss was divided by last, which includes the number of terms in a mean.
    denominator: float = 1.0
    #: The constants among those divisors.
    divisors: list[float] = field(default_factory=list)
    #: A fingerprint of each row of the model's input.
    rows: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class StepFacts:
    """What one rank of a command did on the way to one optimizer step."""

    #: The number of batches that the loop took from its training loaders.
    batches: int
    micro_batches: list[MicroBatch]
    #: The distinct learning rates, and how often a scheduler had moved on since the step before.
    learning_rates: list[float]
    scheduler_steps: int = 0
    #: The norm that the gradient was clipped to, where one call clipped it by its Euclidean norm.
    clip_norm: float | None = None
    #: It was DeepSpeed's engine that clipped, as its config says.
    engine_clips: bool = False
    #: The optimizer reduces gradients itself, so the ranks may hand it different ones.
    reduces_in_step: bool = False
    #: The optimizer keeps its state in 8 bits or fewer, in blocks that depend on how it is sharded.
    rounds_state: bool = False
    #: The exact squared norm of each part of the gradient that the optimizer was handed, which a sketch only nears.
    applied_squares: dict[str, float] = field(default_factory=dict)

    @property
    def rows(self) -> list[int]:
        return [row for micro_batch in self.micro_batches for row in micro_batch.rows]


@dataclass
class Samples:
    """The tokens or actions that one rank drew in one step."""

    #: Fingerprints of what the model was given first, and of all that was drawn.
    prompts: int | None
    drawn: int = 0
    #: The negative logarithm of the chance that a rank with a generator of its own draws the same.
    surprise: float = 0.0
    location: str | None = None
    source: str | None = None


@dataclass(frozen=True)
class LoaderPass:
    """One iteration over a data loader whose batches were trained on."""

    #: Its position among all the iterations that the process began.
    ordinal: int
    #: For each batch, the step in which the loop took it.
    steps: list[int]
    exhausted: bool


@dataclass
class Epoch:
    """The rows that one rank's training loader gives in its first epoch."""

    #: Equal in ranks whose datasets are equal. It is empty for a stream.
    dataset: str
    #: Indices into the dataset or, for a stream, fingerprints of the rows' contents.
    rows: list[int]
    #: False if the epoch was too long to be listed to its end.
    is_whole: bool
    batch_size: int
    workers: int = 0
    #: Where the loader deals one sampler's batches out to the ranks, the number of rows in that sampler.
    dealt_rows: int | None = None
    #: Where the sampler is meant to shuffle, the first rows of the next epoch.
    next_rows: list[int] | None = None
    #: Fingerprints of the contents of the first rows, which can be compared between different data sets.
    contents: list[int] = field(default_factory=list)
    #: The line that iterates over the loader.
    location: str | None = None
    source: str | None = None


@dataclass
class Recording:
    """What one rank of a command was seen to do over its whole run."""

    world_size: int = 1
    #: A launcher gave this process its rank, so the script itself starts no others.
    is_launched: bool = False
    passes: list[LoaderPass] = field(default_factory=list)
    #: What `len` gave for each kind of loader.
    lengths: dict[str, int] = field(default_factory=dict)
    epoch: Epoch | None = None
    #: That is done as the process ends, so one that is killed never gets to it.
    has_listed_epoch: bool = False
    #: The GPUs that hold parameters, as the machine counts them.
    gpus: list[str] = field(default_factory=list)
    #: What drives the loop, with the micro-batches per step and the steps in all that it was told.
    framework: Literal["trainer", "accelerator"] | None = None
    accumulation: int = 1
    planned_steps: int | None = None
    is_sharded: bool = False
    #: A DeepSpeed config defines the optimizer or the schedule, so a run without DeepSpeed has others.
    config_sets_rate: bool = False
    uses_dropout: bool = False
    uses_16_bits: bool = False
    scales_loss: bool = False
    #: Gradients lose precision on their way between ranks, through one of DDP's hooks.
    compresses: bool = False
    #: A row's loss depends on which other rows its GPU has, as under batch norm.
    mixes_rows: bool = False
    #: The steps whose weights and inputs were stored. Later ones are only compared between ranks.
    stored_steps: int = 0
    #: The ranks with which this one exchanges activations, as under tensor, context or pipeline parallelism.
    peers: list[int] = field(default_factory=list)
    #: Some peers are stages of a pipeline, or hold their shards as plain tensors, whose names say nothing.
    is_split_by_hand: bool = False
    #: A fingerprint of what the first step was given, by the loader or the line that gave it.
    given: dict[str, int] = field(default_factory=dict)
    #: The rows of every forward pass, in order, and the line at which the loop first made a batch by itself.
    stream: list[int] = field(default_factory=list)
    #: Those rows are random numbers that stand in for data.
    is_synthetic: bool = False
    batch_location: str | None = None
    batch_source: str | None = None
    samples: list[Samples] = field(default_factory=list)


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

    @property
    def joins(self) -> bool:
        return self.is_merged or len(self.turns[0]) > 1


@dataclass(frozen=True)
class Replay:
    """Runs a command again, on the weights and the rows of its recording."""

    #: The folder of the recording.
    source: str
    #: The number of steps, counted over all optimizers.
    steps: int
    #: By rank, the batches of its loaders. With an empty list, ranks keep their own data.
    feeds: list[list[Feed]]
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
    #: The settings of the Trainer or the Accelerator that are replaced.
    framework: Literal["trainer", "accelerator"] | None = None
    unsharded: bool = False
    accumulation: int = 1
    planned_steps: int | None = None
    #: A Trainer's batch holds the rows of this many recorded ones.
    batch_factor: int = 1


def batch_name(rank: int, ordinal: int, index: int) -> str:
    return f"batch-{rank}-{ordinal}-{index}"
