"""What a run is meant to do, as far as its script or its launcher has said. Checks hold what happened against it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from samestep.records.layout import Layout

#: The run that a training is mathematically equal to:
#: one process that takes each step's rows at once; one process that accumulates the same micro-batches;
#: or plain DDP with the same ranks and micro-batches.
Reference = Literal["full_batch", "micro_batches", "same_ranks"]


@dataclass
class Intent:
    """A field that is None or empty has not been said, and the checks then accept whatever may be meant."""

    #: What should wrap the model. `zero` stands for any of DeepSpeed's stages.
    wrapper: str | None = None
    layout: Layout | None = None
    #: The devices that this rank should use.
    devices: list[str] = field(default_factory=list)
    precision: str | None = None
    quantization: str | None = None
    adapter: str | None = None
    attention: str | None = None
    steps: int | None = None
    reference: Reference | None = None
    #: The number of steps that take their rows from one batch of samples, and add up to one step on all of it.
    steps_per_sample: int = 1
    #: The models are tiny, the rows short and every draw seeded, so equal runs differ by a little rounding alone.
    is_exact: bool = False
    #: For each row of the training set, the `row_mark` of each of its texts.
    rows: list[list[str]] = field(default_factory=list)
    steps_per_epoch: int = 0
    #: The number of rows with which the sampler fills an epoch's last batch. It is negative if that is dropped.
    padding: int = 0
    #: Why no textbook implementation knows the loss, or None if one does.
    why_no_textbook: str | None = "it knows only the losses of built-in trainers"
    #: The folder that will hold the trained model when the run has ended, with its logits in `LOGITS_FILE`.
    export: str | None = None


LOGITS_FILE = "logits.npy"
