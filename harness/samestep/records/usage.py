"""What a rank used of its GPUs and sent to its peers, and the defaults of the config classes that it trained with."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

#: `forward` includes fetching the batch. `backward` lasts until the optimizer is called, so it includes clipping.
Phase = Literal["loading", "forward", "backward", "optimizer"]

PARAMETERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS = "parameters", "gradients", "optimizer state", "activations"
#: Whatever else outlives a step, such as DeepSpeed's buckets.
BUFFERS = "buffers"
#: The kinds of memory, in the order in which a drawing stacks them.
KINDS = (PARAMETERS, BUFFERS, OPTIMIZER_STATE, GRADIENTS, ACTIVATIONS)

#: The size of a built-in model where memory is compared, which is about that of a model of a billion parameters.
REAL_WIDTH, REAL_LAYERS, REAL_VOCABULARY = 2048, 16, 1 << 15


@dataclass(frozen=True)
class Share:
    """The memory of one kind that one line holds, or the collectives of one kind that it calls."""

    #: One of `KINDS`, or the name of a collective.
    kind: str
    location: str
    source: str | None
    #: The file and the function of the line. Unlike the line's number, they outlast a release.
    function: str
    bytes: int
    #: The number of tensors or of calls.
    count: int


@dataclass(frozen=True)
class Level:
    """The bytes that a rank held at one moment, on all its GPUs together."""

    bytes: int = 0
    phase: Phase = "loading"
    #: Only a measuring run records the lines.
    shares: list[Share] = field(default_factory=list)


@dataclass(frozen=True)
class StepUsage:
    """What a rank used from the end of the step before, or of loading, to the end of one optimizer step."""

    peak: Level
    #: What the rank still held when the step had ended.
    kept: Level
    collective_bytes: int = 0
    collectives: int = 0
    #: Only a measuring run records the lines.
    senders: list[Share] = field(default_factory=list)
    #: The most activations in one of the step's forward passes.
    activations: Level = field(default_factory=Level)


@dataclass(frozen=True)
class Timeline:
    """A rank's memory over one step, at a few dozen moments. The step's peak is one of them."""

    phases: list[str]
    #: For each of `KINDS`, the bytes at each moment.
    bytes: dict[str, list[int]]

    def __post_init__(self) -> None:
        for sizes in self.bytes.values():
            if len(sizes) != len(self.phases) or not all(0 <= size < 2**63 for size in sizes):
                raise ValueError("each kind of memory needs one size for each entry of phases")


@dataclass
class RankUsage:
    """All that one rank used. On real GPUs its peaks are CUDA's own, which have no phase, lines or timeline."""

    #: The peak before the first forward pass.
    loading: Level = field(default_factory=Level)
    steps: list[StepUsage] = field(default_factory=list)
    #: The timeline of the last step.
    timeline: Timeline | None = None
    #: Each config class of the libraries that had an instance in the first step, as `module:name`.
    config_classes: list[str] = field(default_factory=list)
    #: The files whose temporaries a measuring run left out, because they take the place of Triton kernels.
    uncounted_files: list[str] = field(default_factory=list)
    #: In a run at full size, the peak after the last step.
    ending: Level = field(default_factory=Level)

    @property
    def peak_bytes(self) -> int:
        return max([self.loading.bytes, self.ending.bytes, *(step.peak.bytes for step in self.steps)])


#: By `module:name` of a config class, the default of each of its arguments.
Defaults = dict[str, dict[str, Any]]


def readable_bytes(size: float) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(size) >= 1 << shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size:.0f} bytes"
