"""What one rank observed. Its tensors lie beside it in a safetensors file, under the keys of `tensor_key`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from samestep.records.recording import Recording, StepFacts

#: The run that a trainer's result is mathematically equal to:
#: one process that takes each step's rows at once; one process that accumulates the same micro-batches;
#: or plain DDP with the same ranks and micro-batches.
Reference = Literal["full_batch", "micro_batches", "same_ranks"]

#: `weights` are whole trainable parameters after a step (step 0: before training). A run that is its own reference adds
#: `local_gradient`, from this rank's losses alone, and `applied_gradient`, which its optimizer was given.
#: A command has sketches of this rank's parts of the weights, and of the gradient before and after clipping.
TensorKind = Literal["weights", "local_gradient", "applied_gradient", "unclipped_gradient", "logits"]


def tensor_key(kind: TensorKind, step: int, parameter: str = "") -> str:
    return f"{kind}/{step}/{parameter}"


@dataclass(frozen=True)
class Placement:
    """The tensors of one kind that one model had on one device."""

    #: policy, reference, reward or value; or optimizer.
    role: str
    #: parameter, buffer, gradient, state, batch or loss.
    kind: str
    device: str
    count: int
    example: str


@dataclass(frozen=True)
class Step:
    #: This rank's share: the step's loss is the mean over ranks.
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


@dataclass(frozen=True)
class Engagement:
    """How the policy was really run."""

    world_size: int
    backend: str | None
    #: none, ddp, data_parallel, fsdp1, fsdp2, or zero0 to zero3.
    wrapper: str
    #: Element counts: the whole model, this rank's part between steps, all that trains, and what this rank steps.
    elements: int
    resident_elements: int
    trainable_elements: int
    stepped_elements: int
    #: Layers by quantization type.
    quantized_layers: dict[str, int]
    adapter_layers: int
    #: Output types of the policy's linear layers during training.
    compute_dtypes: list[str]


@dataclass
class Trace:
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
    #: Only a command's ranks have one.
    recording: Recording | None = None
