"""What the ranks of one run are asked to do, and where they leave their answers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from samestep.records.trace import Reference

#: GradScaler starts at 65,536 and skips steps until nothing overflows, which takes other steps in other modes.
LOSS_SCALE = 1024.0
#: A clipping threshold under which the clipping code runs, but never clips.
UNREACHED_NORM = 1e9


@dataclass(frozen=True)
class Job:
    trainer: str
    parallelism: str
    quantization: str
    adapter: str
    precision: str
    model: str
    ref_model: str
    gpus: int
    first_gpu: int
    choose_gpus_by: str
    ranks: int
    #: Rows per optimizer step, over all ranks and micro-batches.
    batch_size: int
    grad_accum: int
    steps: int
    seed: int
    trainer_args: dict[str, Any]
    params: dict[str, Any]
    #: `virtual` or `cuda`.
    devices: str
    #: Each has `gpus` of its own, and its own torchrun agent.
    nodes: int = 1
    #: Every rank runs on the same GPU.
    shares_gpu: bool = False
    layers: int = 2
    tie_embeddings: bool | None = None
    load_by: str = "instance"
    ragged_rows: bool = True
    steps_per_epoch: int | None = None
    #: From a file of the user's: accelerate's FSDP section, or a whole DeepSpeed config.
    user_config: dict[str, Any] | None = None
    zero3_init: bool = True
    #: A key of `worker.tasks`, and what that task needs.
    task: str = "train"
    task_input: dict[str, Any] = field(default_factory=dict)

    def reference(self, kind: Reference) -> Job:
        if kind == "same_ranks" and self.ranks > 1:
            return replace(self, parallelism="ddp", user_config=None, zero3_init=True, nodes=1, gpus=self.ranks)
        return self.in_one_process(1 if kind == "full_batch" else self.grad_accum * self.ranks)

    def in_one_process(self, grad_accum: int = 1) -> Job:
        plain = replace(self, parallelism="single", user_config=None, zero3_init=True, grad_accum=grad_accum)
        return replace(plain, gpus=1, first_gpu=0, ranks=1, nodes=1, shares_gpu=False)

    @property
    def machine_gpus(self) -> int:
        """Those of one node."""
        return 1 if self.shares_gpu else self.first_gpu + self.gpus

    @property
    def gpus_in_all(self) -> int:
        return 1 if self.shares_gpu else self.nodes * self.machine_gpus

    @property
    def visible_gpus(self) -> range:
        """Positions among the machine's GPUs."""
        return range(0 if self.choose_gpus_by == "index" else self.first_gpu, self.machine_gpus)

    @property
    def used_indices(self) -> list[int]:
        """As torch counts them, among the visible GPUs."""
        return list(range(len(self.visible_gpus)))[-self.gpus :]

    @property
    def has_smooth_updates(self) -> bool:
        """An optimizer that takes signs or rounds its state turns noise in a gradient into a whole step."""
        optimizer = str(self.trainer_args.get("optim", "sgd"))
        is_plain_adam = optimizer in ("adamw_torch", "adamw_torch_fused", "adamw_hf")
        return optimizer == "sgd" or (is_plain_adam and "adam_epsilon" not in self.trainer_args)

    @property
    def micro_batch_size(self) -> int:
        return self.batch_size // (self.ranks * self.grad_accum)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def job(self) -> Path:
        return self.path / "job.json"

    @property
    def accelerate_config(self) -> Path:
        return self.path / "accelerate.yaml"

    @property
    def deepspeed_config(self) -> Path:
        return self.path / "deepspeed.json"

    @property
    def launcher_log(self) -> Path:
        return self.path / "launcher.log"

    @property
    def journals(self) -> Path:
        return self.path / "collectives"

    @property
    def output(self) -> Path:
        """What the trainer saves, for another run to load."""
        return self.path / "output"

    @property
    def scratch(self) -> Path:
        """Models and temporary files. Removed when the ranks have ended."""
        return self.path / "scratch"

    def log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def trace(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.json"

    def tensors(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.safetensors"

    def done(self, rank: int) -> Path:
        """Made once the rank's trace is final."""
        return self.path / f"rank-{rank}.done"

    def pid(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.pid"

    def exit_status(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.exit"

    def stack(self, rank: int) -> Path:
        """The rank's Python stacks, written on SIGUSR1 and on a fatal signal."""
        return self.path / f"rank-{rank}.stack"
