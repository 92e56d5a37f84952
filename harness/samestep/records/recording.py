"""What is recorded of a user's command besides its tensors, and how a further run replays that recording."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class StepFacts:
    """What one rank of a command did on the way to one optimizer step."""

    #: The number of batches that the loop took from its training loaders.
    batches: int
    #: A fingerprint of the first tensor that a module was given.
    inputs: int | None
    #: The distinct learning rates, and how often a scheduler had moved on since the step before.
    learning_rates: list[float]
    scheduler_steps: int
    #: The norm that the gradient was clipped to, where one call clipped it by its Euclidean norm.
    clip_norm: float | None
    #: It was DeepSpeed's engine that clipped, as its config says.
    engine_clips: bool
    #: The constants by which the loss was divided last.
    divisors: list[float]
    #: The script changed the gradient by code of its own. This is measured only in one process.
    edits_gradient: bool
    #: The exact squared norm of each part of the gradient that the optimizer was handed, which a sketch only nears.
    applied_squares: dict[str, float] = field(default_factory=dict)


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
    samples: bool = False
    #: The axis of a device mesh along which ranks share rows and split the model or the sequence.
    model_axis: str | None = None


@dataclass(frozen=True)
class Feed:
    """The batches that take the place of one iteration over a loader."""

    #: Each batch is made of the recorded batches of these names.
    batches: list[list[str]]
    exhausted: bool
    #: By rank, the position of the iteration among all that the process begins.
    ordinals: list[int]


@dataclass(frozen=True)
class Replay:
    """Runs a command again, on the weights and the rows of its recording."""

    #: The folder of the recording.
    source: str
    #: The number of steps, counted over all optimizers.
    steps: int
    #: By rank. Ranks beyond the list get its last entry, and with an empty list they keep their own data.
    feeds: list[list[Feed]]
    #: The recorded rows are collated afresh. Otherwise each batch comes as it was, with its random state.
    collates: bool = False
    lengths: dict[str, int] = field(default_factory=dict)
    in_fp32: bool = False
    #: Of the ranks that a launcher starts, the first runs as a world of one, and the others end at once.
    first_rank_only: bool = False
    #: The settings of the Trainer or the Accelerator that are replaced.
    framework: Literal["trainer", "accelerator"] | None = None
    unsharded: bool = False
    accumulation: int = 1
    planned_steps: int | None = None


def batch_name(rank: int, ordinal: int, index: int) -> str:
    return f"batch-{rank}-{ordinal}-{index}"
