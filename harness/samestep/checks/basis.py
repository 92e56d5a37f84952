"""What a check compared a run with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from samestep.records.job import Job


class Against:
    """The references. Reports store these names, and `report/table.py` has the words for them."""

    RANKS: Final = "ranks"
    ONE_PROCESS: Final = "one_process"
    FULL_BATCH: Final = "full_batch"
    MICRO_BATCHES: Final = "micro_batches"
    PARTS: Final = "parts"
    PLAIN_DDP: Final = "plain_ddp"
    REFERENCE_COMMAND: Final = "reference_command"
    DEVICES: Final = "devices"
    CONFIG: Final = "config"
    DATA_SET: Final = "data_set"
    WEIGHTS: Final = "weights"
    UNINTERRUPTED: Final = "uninterrupted"
    POLICY: Final = "policy"
    TEXTBOOK: Final = "textbook"
    EARLIER_STEPS: Final = "earlier_steps"
    GPU_MEMORY: Final = "gpu_memory"
    BASE_STACK: Final = "base_stack"
    VIRTUAL_DEVICES: Final = "virtual_devices"


@dataclass(frozen=True)
class Basis:
    """One reference that a check held the run to."""

    against: str
    #: The first and the last step that were compared, if the comparison is about steps.
    steps: tuple[int, int] | None = None
    #: How the comparison was narrowed, such as "in fp32". These are only shown.
    ways: tuple[str, ...] = ()


#: What a check holds a run to, unless it names a reference of its own.
USUAL = {
    "placement": Against.DEVICES,
    "engagement": Against.CONFIG,
    **dict.fromkeys(("parity", "collectives", "data", "files"), Against.RANKS),
    "oracle": Against.TEXTBOOK,
    "export": Against.WEIGHTS,
    "resume": Against.UNINTERRUPTED,
    "memory": Against.EARLIER_STEPS,
}


def kind_of_replay(job: Job) -> str:
    """Return the reference that a replay stands for."""
    dealing = job.replay.dealing if job.replay else None
    if not dealing:
        return Against.PLAIN_DDP
    if len(dealing.turns) > 1:
        return Against.MICRO_BATCHES
    return Against.FULL_BATCH if dealing.is_merged else Against.ONE_PROCESS
