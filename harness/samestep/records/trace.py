"""What one rank observed. Its tensors lie beside it in a safetensors file, under the keys of `tensor_key`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from samestep.records.inspection import InspectedStep
from samestep.records.recording import Recording, StepFacts
from samestep.records.usage import Defaults, RankUsage

#: The run that a trainer's result is mathematically equal to:
#: one process that takes each step's rows at once; one process that accumulates the same micro-batches;
#: or plain DDP with the same ranks and micro-batches.
Reference = Literal["full_batch", "micro_batches", "same_ranks"]

#: `weights` are whole trainable parameters after a step (step 0: before training). A run that is its own reference adds
#: `local_gradient`, from this rank's losses alone, and `applied_gradient`, which its optimizer was given.
#: A command has sketches of this rank's parts of the weights, of the gradient before and after clipping, and of the
#: `update`. Its replays in one process have the `local_gradient` as the last backward pass left it.
TensorKind = Literal["weights", "local_gradient", "applied_gradient", "unclipped_gradient", "update", "logits"]


def tensor_key(kind: TensorKind, step: int, parameter: str = "") -> str:
    return f"{kind}/{step}/{parameter}"


#: Token ids below this are special ones, which differ between releases and collators. Made-up words follow.
FIRST_WORD = 4


def row_mark(tokens: Iterable[int]) -> str:
    """A made-up row's first three words, by which it is known whatever a trainer adds to it."""
    return " ".join(itertools.islice((str(token) for token in tokens if token >= FIRST_WORD), 3))


@dataclass(frozen=True)
class Placement:
    """The tensors of one kind that one model had on one device."""

    #: The model (policy, reference, reward or value), or `optimizer`.
    role: str
    #: The kind of tensor: parameter, buffer, gradient, state, batch or loss.
    kind: str
    device: str
    count: int
    example: str


@dataclass(frozen=True)
class Step:
    """What one rank observed in one optimizer step."""

    #: This rank's loss. The step's loss is the mean over ranks.
    loss: float | None
    #: This rank's share of the squared norm of the gradient that the optimizer was given. Ranks' shares add up.
    gradient_squares: float
    #: Each token row that the policy trained on, without its padding.
    rows: list[str]
    placements: list[Placement]
    #: A checksum of this rank's part of the weights that must not train, by role.
    frozen: dict[str, int] = field(default_factory=dict)
    #: Where the gradient is clipped, the whole norm that the library measured before it did so.
    unclipped_norm: float | None = None
    #: Only a command's steps have these.
    facts: StepFacts | None = None
    learning_rate: float | None = None
    #: The term that balances a mixture of experts, with its coefficient: the mean over this rank's micro-batches.
    router_loss: float = 0.0


@dataclass(frozen=True)
class Engagement:
    """How the policy was really run, which the `engagement` check holds against what was asked for."""

    world_size: int
    backend: str | None
    #: What wrapped the model: none, ddp, data_parallel, tp, fsdp1, fsdp2, or zero0 to zero3.
    wrapper: str
    #: Element counts: the whole model, this rank's part between steps, all that trains, and what this rank steps.
    elements: int
    resident_elements: int
    trainable_elements: int
    stepped_elements: int
    #: The number of layers of each quantization type.
    quantized_layers: dict[str, int]
    adapter_layers: int
    #: Output types of the policy's linear layers during training.
    compute_dtypes: list[str]
    dora_layers: int = 0
    #: The attention that the policy's config names.
    attention: str | None = None
    #: The most ways that tensor parallelism splits a parameter, and the fewest ranks that step the same elements.
    tensor_shards: int = 1
    least_copies: int = 1
    #: The number of devices on which this rank's batches entered the model.
    batch_devices: int = 1


@dataclass
class Trace:
    """All that one rank recorded, apart from tensors. The rank fills it as it trains, and writes it when it ends."""

    rank: int
    #: The devices that this rank is meant to use.
    home_devices: list[str]
    reference: Reference = "full_batch"
    #: The gradient norm that the trainer clips to.
    clip_norm: float | None = None
    #: The share of its size by which a trained weight may be rounded when it is stored.
    weight_rounding: float = 2.0**-24
    steps: list[Step] = field(default_factory=list)
    engagement: Engagement | None = None
    #: By role, the device of each part of the model: after the first step, or when the rank failed before it.
    modules: dict[str, dict[str, str]] = field(default_factory=dict)
    #: Files from outside the stack that the run looked for, each with its `source.file_state`.
    sources: dict[str, str] = field(default_factory=dict)
    started: bool = False
    usage: RankUsage = field(default_factory=RankUsage)
    #: Only a run that is asked for the defaults of config classes has them.
    defaults: Defaults = field(default_factory=dict)
    #: Only a command's ranks have one.
    recording: Recording | None = None
    #: The numbers that a Trainer logged, by name and then by step.
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    #: For each row of the training set, the `row_mark` of each of its texts.
    promised_rows: list[list[str]] = field(default_factory=list)
    #: The number of steps among which each rank shuffles one batch of samples, where they add up to one larger step.
    steps_per_sample: int = 1
    #: Only an inspected run has these. The last holds what followed the last step.
    inspection: list[InspectedStep] = field(default_factory=list)
