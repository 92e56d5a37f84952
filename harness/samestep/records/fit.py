"""The memory that a job needs at full size."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

FitPhase = Literal["loading", "training", "evaluation", "generation", "saving", "resuming"]

#: What a process takes of a GPU outside torch's allocator: CUDA's context with its kernels, and NCCL's buffers.
CONTEXT_BYTES, NCCL_BYTES = 600 << 20, 600 << 20


def allowance(gpus: int) -> int:
    return CONTEXT_BYTES + (NCCL_BYTES if gpus > 1 else 0)


@dataclass(frozen=True)
class Peak:
    """The most that one process held of one GPU in one phase."""

    phase: FitPhase
    #: The GPU's number on its node.
    gpu: str
    allocated: int
    reserved: int
    #: The part of what is reserved that could not be given back, since live tensors lay in its segments.
    occupied: int
    #: The line that allocated up to the peak.
    location: str | None = None
    source: str | None = None


@dataclass
class RankFit:
    """What one process of a run at full size needed."""

    peaks: list[Peak] = field(default_factory=list)
    host_bytes: int = 0
    assumptions: list[str] = field(default_factory=list)
    was_compiled: bool = False
    #: The shape of the largest tensor that a training pass began with.
    largest_input: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class PhaseMemory:
    """The peaks of one phase, by rank. A rank that uses several GPUs counts with its fullest."""

    name: FitPhase
    allocated_bytes: list[int]
    reserved_bytes: list[int]


@dataclass(frozen=True)
class Fit:
    """What the check `fit` measured. Each list goes by rank."""

    allocated_bytes: list[int]
    reserved_bytes: list[int]
    #: The phase in which the most was allocated.
    phase: FitPhase
    phases: list[PhaseMemory] = field(default_factory=list)
    #: The most that the rank's tensors took of the host's memory.
    host_bytes: list[int] = field(default_factory=list)
    gpu_bytes: int = 0
    allowance_bytes: int = 0
    assumptions: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        lists = [self.allocated_bytes, self.reserved_bytes, self.host_bytes, [self.gpu_bytes, self.allowance_bytes]]
        lists += [sizes for each in self.phases for sizes in (each.allocated_bytes, each.reserved_bytes)]
        if not all(0 <= size < 2**63 for sizes in lists for size in sizes):
            raise ValueError("a size must be a number of bytes")
