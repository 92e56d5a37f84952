"""Where a job trains: its nodes, its GPUs and the mesh that its ranks form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

#: The most virtual GPUs that one process can have.
MAX_GPUS = 64


@dataclass(frozen=True)
class Mesh:
    """The number of ranks along each axis of parallelism."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    context: int = 1

    @property
    def data_parallel_size(self) -> int:
        """The number of different micro-batches that are trained on at once."""
        return self.replicate * self.shard

    @property
    def world_size(self) -> int:
        return self.data_parallel_size * self.tensor * self.context


@dataclass(frozen=True)
class Mode:
    """What a value of the setting `parallelism` asks of a run."""

    #: What wraps the model, as `Engagement.wrapper` names it. Every wrapper runs one rank per GPU.
    wrapper: str
    shards_parameters: bool = False
    shards_optimizer: bool = False
    offloads_parameters: bool = False
    offloads_optimizer: bool = False
    #: One process spreads the layers over the GPUs.
    splits_layers: bool = False

    @property
    def distributed(self) -> bool:
        return self.wrapper != "none"

    @property
    def zero_stage(self) -> int | None:
        return int(self.wrapper[-1]) if self.wrapper.startswith("zero") else None

    @property
    def fsdp_version(self) -> int | None:
        return int(self.wrapper[-1]) if self.wrapper.startswith("fsdp") else None

    def mesh(self, gpus: int) -> Mesh:
        """The mesh that this mode forms on that many GPUs, counted over all nodes."""
        return Mesh(shard=gpus) if self.shards_optimizer else Mesh(replicate=gpus if self.distributed else 1)


MODES = {
    "single": Mode("none"),
    "ddp": Mode("ddp"),
    "fsdp1": Mode("fsdp1", shards_parameters=True, shards_optimizer=True),
    "fsdp2": Mode("fsdp2", shards_parameters=True, shards_optimizer=True),
    "zero1": Mode("zero1", shards_optimizer=True),
    "zero2": Mode("zero2", shards_optimizer=True),
    "zero3": Mode("zero3", shards_parameters=True, shards_optimizer=True),
    "zero2-offload": Mode("zero2", shards_optimizer=True, offloads_optimizer=True),
    "zero3-offload": Mode("zero3", True, True, offloads_parameters=True, offloads_optimizer=True),
    "fsdp2-offload": Mode("fsdp2", True, True, offloads_parameters=True, offloads_optimizer=True),
    "device_map": Mode("none", splits_layers=True),
}


@dataclass(frozen=True)
class Layout:
    """The devices of a job, and how its ranks are arranged on them. The default is one process on one GPU."""

    #: `virtual` or `cuda`.
    devices: str
    #: The number of GPUs that the job uses on one node.
    gpus: int = 1
    mesh: Mesh = Mesh()
    #: The name of `mode`.
    parallelism: str = "single"
    mode: Mode = MODES["single"]
    #: Each node has GPUs of its own, and its own torchrun agent.
    nodes: int = 1
    first_gpu: int = 0
    choose_gpus_by: str = "visible_devices"
    #: Every rank runs on the same GPU.
    shares_gpu: bool = False
    #: From a file of the user's: accelerate's FSDP section, or a whole DeepSpeed config.
    user_config: dict[str, Any] | None = None
    zero3_init: bool = True
    #: The bytes that each virtual GPU holds, or None for the default.
    gpu_memory: int | None = None

    @property
    def world_size(self) -> int:
        return self.mesh.world_size

    @property
    def data_parallel_size(self) -> int:
        return self.mesh.data_parallel_size

    @property
    def gpus_per_node(self) -> int:
        """The number of GPUs that one node must have, counting those that `first_gpu` passes over."""
        return 1 if self.shares_gpu else self.first_gpu + self.gpus

    @property
    def gpus_in_all(self) -> int:
        return 1 if self.shares_gpu else self.nodes * self.gpus_per_node

    @property
    def visible_gpus(self) -> range:
        """The positions, among a node's GPUs, of those that its ranks can see."""
        return range(0 if self.choose_gpus_by == "index" else self.first_gpu, self.gpus_per_node)

    @property
    def used_indices(self) -> list[int]:
        """The indices of the GPUs in use, as torch counts the visible ones."""
        return list(range(len(self.visible_gpus)))[-self.gpus :]
