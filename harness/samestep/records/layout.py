"""Where a job trains: its nodes, its GPUs and the mesh that its ranks form."""

from __future__ import annotations

from dataclasses import dataclass, replace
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

    #: What wraps the model, as `Engagement.wrapper` names it.
    wrapper: str
    shards_parameters: bool = False
    shards_optimizer: bool = False
    offloads_parameters: bool = False
    offloads_optimizer: bool = False
    #: One process spreads the layers over the GPUs.
    splits_layers: bool = False
    #: The ranks along these axes of the mesh, where 0 stands for all. The rest are further replicas or shards.
    replicate: int = 1
    tensor: int = 1
    context: int = 1
    #: Each node holds all shards, as with FSDP1's hybrid strategies.
    shards_within_node: bool = False
    default_gpus: int = 2

    @property
    def distributed(self) -> bool:
        """Whether each GPU has a rank of its own."""
        return self.wrapper not in ("none", "data_parallel")

    @property
    def fixed_ranks(self) -> int:
        """The number that the world size must be a multiple of."""
        return self.replicate * (self.tensor or 1) * (self.context or 1)

    @property
    def zero_stage(self) -> int | None:
        return int(self.wrapper[-1]) if self.wrapper.startswith("zero") else None

    @property
    def fsdp_version(self) -> int | None:
        return int(self.wrapper[-1]) if self.wrapper.startswith("fsdp") else None

    def mesh(self, gpus: int, nodes: int = 1) -> Mesh:
        """The mesh that this mode forms on `nodes` nodes with that many GPUs each."""
        ranks = gpus * nodes if self.distributed else 1
        replicate = nodes if self.shards_within_node else self.replicate
        tensor, context = self.tensor or ranks, self.context or ranks
        rest = max(ranks // (replicate * tensor * context), 1)
        if self.shards_optimizer:
            return Mesh(replicate, rest, tensor, context)
        return Mesh(replicate * rest, 1, tensor, context)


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
    "dp": Mode("data_parallel"),
    "hsdp": Mode("fsdp2", True, True, replicate=2, default_gpus=4),
    "tp": Mode("tp", tensor=0),
    "fsdp2-tp": Mode("fsdp2", True, True, tensor=2, default_gpus=4),
    "cp": Mode("fsdp2", True, True, context=0),
    "sp": Mode("zero3", True, True, context=0),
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
    #: From a file of the user's: the keys of accelerate's `parallelism_config` that are not sizes.
    mesh_options: dict[str, Any] | None = None
    zero3_init: bool = True
    #: The bytes that each virtual GPU holds, or None for the default.
    gpu_memory: int | None = None

    @property
    def world_size(self) -> int:
        return self.mesh.world_size

    @property
    def data_parallel_size(self) -> int:
        """The number of different micro-batches that are trained on at once, by ranks or by one process's threads."""
        return self.gpus if self.mode.wrapper == "data_parallel" else self.mesh.data_parallel_size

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

    @property
    def deepspeed_optimization(self) -> dict[str, Any]:
        """The `optimizer` and the `scheduler` of the user's DeepSpeed config, where it has them."""
        return {key: value for key, value in (self.user_config or {}).items() if key in ("optimizer", "scheduler")}

    def plain(self, ranks: int) -> Layout:
        """Return one process, or DDP. Only DeepSpeed can build the optimizer and the schedule of its config."""
        name, config = "ddp" if ranks > 1 else "single", None
        if sections := self.deepspeed_optimization:
            name, config = "zero1", {"zero_optimization": {"stage": 1}, "gradient_clipping": "auto", **sections}
        plain = Layout(self.devices, ranks, MODES[name].mesh(ranks), name, MODES[name], user_config=config)
        return replace(plain, shares_gpu=self.shares_gpu and ranks > 1)
