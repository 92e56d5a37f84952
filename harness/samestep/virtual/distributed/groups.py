"""Process groups for which a program asks NCCL. They are gloo groups that call themselves `nccl`."""

from __future__ import annotations

import datetime
import functools
import inspect
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from samestep.virtual.core import devices, patching
from samestep.virtual.core.refusals import refuse
from samestep.virtual.distributed import messages

#: For each group by name, the backend that the program asked for on each type of device.
backends: dict[str, dict[str, str]] = {}
_splits: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _create_on_gloo(create: Any) -> Any:
    signature = inspect.signature(create)

    @functools.wraps(create)
    def create_group(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        asked = arguments["backend"]
        config = c10d.BackendConfig(c10d.Backend(asked))
        served = {kind: str(name) for kind, name in config.get_device_backend_map().items()}
        if "nccl" not in served.values():
            backends.pop(arguments["group_name"], None)  # names are reused once a group is destroyed
            return create(*args, **kwargs)
        if not devices.count():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        if arguments.get("device_id") is not None:
            # NCCL connects in C++, which leaves `torch.cuda.is_initialized()` false. DeviceMesh goes by that.
            devices.require_index(devices.index_of(arguments["device_id"]))
        dropped = {name: None for name in ("backend_options", "pg_options", "device_id") if name in arguments}
        group, store = create(**(dict(arguments) | dropped | {"backend": c10d.Backend("gloo")}))
        if isinstance(group, dist.ProcessGroup):
            backends[group.group_name] = served
            c10d._world.pg_map[group] = (asked, store)
            c10d._world.pg_backend_config[group] = str(config)
            if arguments.get("device_id") is not None:
                group.bound_device_id = arguments["device_id"]
        return group, store

    return create_group


def _split(
    parent: Any, ranks: list[int], *, timeout: Any, group_name: str, group_desc: str | None, **options: Any
) -> Any:
    """Make the group that NCCL would split from `parent`. Its ranks connect anew, as they do for any gloo group."""
    # The ranks meet by the number of the split, since some releases give one group a different name on each rank.
    _splits[parent] = _splits.get(parent, 0) + 1
    if parent.rank() not in ranks:
        return None
    store = dist.PrefixStore(f"split {_splits[parent]} from {ranks[0]}/", parent.get_group_store())
    place = list(ranks).index(parent.rank()), len(ranks)
    group, gloo = dist.ProcessGroup(store, *place), dist.ProcessGroupGloo(store, *place, timeout=timeout)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    for kind in ("cpu", "cuda"):
        group._register_backend(devices.parse(kind), dist.ProcessGroup.BackendType.GLOO, gloo)
    group._set_group_name(group_name)
    group._set_group_desc(group_desc or f"{parent.group_desc}:split")
    served = backends[parent.group_name]
    kept = {kind: served[kind] for kind in [device.type for device in options.get("device_types") or ()] or served}
    backends.pop(group_name, None)
    if "nccl" in kept.values():
        backends[group_name] = kept
    return group


def _split_as_nccl() -> None:
    source = c10d._get_split_source  # `new_group` would split too, which only saves NCCL some time
    c10d._get_split_source = lambda group, *args: None if group.group_name in backends else source(group, *args)
    if not hasattr(dist.ProcessGroup, "split_group"):
        patching.replace(dist, {"split_group": refuse("split_group in this release of torch", "Use new_group.")})
        return
    split = dist.ProcessGroup.split_group
    dist.ProcessGroup.split_group = lambda parent, *args, **kwargs: (
        _split if parent.group_name in backends else split
    )(parent, *args, **kwargs)
    # `split_group` copies the parent's options, which gloo's do not always allow. `_split` ignores the copy.
    options = dist.ProcessGroupGloo._Options
    if not hasattr(options, "__deepcopy__"):
        options.__deepcopy__ = lambda original, memo: original


def _describe_groups_as_asked() -> None:
    group_class = dist.ProcessGroup
    device_types, name = group_class._device_types, group_class.name

    def served(group: Any) -> dict[str, str] | None:
        return backends.get(c10d._world.pg_names.get(group, ""))

    def _device_types(group: Any) -> Any:
        kinds = served(group)
        return device_types.__get__(group) if kinds is None else [devices.parse(kind) for kind in kinds]

    group_class._device_types = property(_device_types)
    group_class.name = lambda group: name(group) if served(group) is None else "nccl"
    group_class._get_backend_name = group_class.name
    # A device mesh splits the default group only if its backend for the GPU has the name that was asked for.
    gloo_name = dist.ProcessGroupGloo.name
    dist.ProcessGroupGloo.name = lambda gloo: (
        "nccl" if getattr(gloo.options, "group_name", None) in backends else gloo_name(gloo)
    )


def _coalesce_as_nccl() -> None:
    """gloo cannot batch calls. They run one by one, and the batch waits for those that may still be in flight."""
    group_class = dist.ProcessGroup
    start, end = group_class._start_coalescing, group_class._end_coalescing

    def is_stand_in(group: Any, device: Any) -> bool:
        return group.group_name in backends and device.type == "cuda"

    group_class._start_coalescing = lambda group, device: (
        messages.start_batch() if is_stand_in(group, device) else start(group, device)
    )
    group_class._end_coalescing = lambda group, device: (
        messages.end_batch() if is_stand_in(group, device) else end(group, device)
    )


class ProcessGroupNCCL:
    """The class that builds without NCCL lack. Programs use it for its options, which only tune NCCL's speed."""

    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)

    class NCCLConfig:
        #: The smallest C int is how NCCL spells a setting that was not made.
        blocking = cga_cluster_size = min_ctas = max_ctas = split_share = cta_policy = -(2**31)
        net_name: str | None = None

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = ProcessGroupNCCL.NCCLConfig()
            self.split_from, self.split_color = None, 0

    @staticmethod
    def get_build_nccl_version() -> Any:
        return torch.cuda.nccl.version()

    get_runtime_nccl_version = get_build_nccl_version


def install() -> None:
    c10d._new_process_group_helper = _create_on_gloo(c10d._new_process_group_helper)
    dist.is_nccl_available = c10d.is_nccl_available = lambda: True
    if not hasattr(dist, "ProcessGroupNCCL"):
        dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = ProcessGroupNCCL
        c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
    instead = "Use init_process_group or new_group."
    dist.ProcessGroupNCCL.__new__ = refuse("A ProcessGroupNCCL that is built by hand", instead)
    patching.replace(dist, {"shrink_group": refuse("shrink_group", "Make a new group of the remaining ranks.")})
    _split_as_nccl()
    _describe_groups_as_asked()
    _coalesce_as_nccl()
