"""The script that a scenario's trainer stands for, with the config that it reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from samestep.records.layout import Layout

#: GradScaler starts at 65,536 and skips steps until nothing overflows, which may be all the steps of a short run.
LOSS_SCALE = 1024.0

#: The names are those of the files that implement them, so neither can be there without the other.
BUILT_IN_TRAINERS = tuple(sorted(file.stem for file in Path(__file__).parents[1].glob("recipes/[a-z]*.py")))

#: Besides training, the script can take one textbook step, load an exported model, or list the defaults of configs.
Task = Literal["train", "textbook", "reload", "defaults"]


@dataclass(frozen=True, kw_only=True)
class Script:
    """A workload whose ranks samestep starts: `python -m samestep.recipes`. Most fields are a case's settings."""

    #: The name of a recipe, or `path.py:function`.
    trainer: str
    quantization: str
    adapter: str
    precision: str
    model: str
    layers: int
    width: int
    attention: str
    tie_embeddings: bool | None
    load_by: str
    ref_model: str
    generation: str
    grad_accum: int
    batch_size: int
    steps: int
    steps_per_epoch: int | None
    data: str
    epochs: int | None
    rows: int | None
    ragged_rows: bool
    seed: int
    trainer_args: dict[str, Any]
    params: dict[str, Any]

    micro_batch_size: int
    #: The size of the data set follows from this. Unlike `batch_size`, it is the same in a replay.
    rows_per_step: int
    #: The rows of an epoch, once the sampler has filled or dropped its last batch.
    padded_rows: int | None = None
    #: The only fused attention kernel for fp32 takes no heads that share their keys, and pads its sums to 32
    #: positions. torch's context parallelism can merge those only if each piece of a row is a multiple of that.
    is_ring_in_fp32: bool = False
    least_vocabulary: int = 0
    #: A Trainer saves a checkpoint after this step, and its model at the end.
    saves_at: int | None = None
    exports: bool = False
    #: The observer ignores whatever the function trains before it returns a Trainer or calls `run.probe.begin`.
    announces_training: bool = True
    task: Task = "train"
    task_input: dict[str, Any] = field(default_factory=dict)

    @property
    def is_built_in(self) -> bool:
        return ":" not in self.trainer

    @property
    def row_stretch(self) -> int:
        """How many times as long as usual the rows are."""
        return 6 if self.is_ring_in_fp32 else 1

    @property
    def has_whole_micro_batches(self) -> bool:
        """Whether no micro-batch is short, so that a mean of their means is the mean over their rows."""
        return not self.padded_rows or not self.padded_rows % self.micro_batch_size


@dataclass(frozen=True, kw_only=True)
class Training(Script):
    """A script's config together with its layout. A trainer's function knows this as `run.job`."""

    layout: Layout

    @property
    def ranks(self) -> int:
        """The world size."""
        return self.layout.world_size

    @property
    def parallelism(self) -> str:
        return self.layout.parallelism

    @property
    def devices(self) -> str:
        return self.layout.devices

    @property
    def gpus(self) -> int:
        return self.layout.gpus

    @property
    def nodes(self) -> int:
        return self.layout.nodes

    @property
    def first_gpu(self) -> int:
        return self.layout.first_gpu

    @property
    def choose_gpus_by(self) -> str:
        return self.layout.choose_gpus_by

    @property
    def row_multiple(self) -> int | None:
        """What rows are padded to. To balance their work, ranks take one piece from each half of a row."""
        ranks = self.layout.mesh.context
        return 2 * ranks * (32 if self.is_ring_in_fp32 else 1) if ranks > 1 else None
