"""The NCCL stand-in: a gloo group that calls itself `nccl`, accepts what NCCL accepts and refuses what it refuses."""

from __future__ import annotations

import datetime
import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from samestep.virtual.core import devices, labels, violations
from samestep.virtual.core.known_devices import CPU, Device
from samestep.virtual.core.labels import Tensor
from samestep.virtual.core.operators import tensors_in
from samestep.virtual.distributed import interception, transport
from samestep.virtual.distributed.interception import CollectiveCall

#: For each group by name, the backend that the program asked for on each type of device.
_backends: dict[str, dict[str, str]] = {}

# The arguments whose strides NCCL checks. It stages lists through a flat buffer, and takes the rest on trust.
_CONTIGUOUS = {
    "allreduce": ("tensors",),
    "broadcast": ("tensors",),
    "reduce": ("tensors",),
    "allgather": ("input_tensors",),
    "allgather_base": ("output_tensor", "input_tensor"),
    "reduce_scatter": ("output_tensors",),
    "alltoall_base": ("output", "input"),
    "alltoall": ("output_tensors", "input_tensors"),
}


def _create_on_gloo(create: Any) -> Any:
    signature = inspect.signature(create)

    @functools.wraps(create)
    def create_group(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        asked = arguments["backend"]
        config = c10d.BackendConfig(c10d.Backend(asked))
        served = {kind: str(name) for kind, name in config.get_device_backend_map().items()}
        if "nccl" not in served.values():
            _backends.pop(arguments["group_name"], None)  # names are reused once a group is destroyed
            return create(*args, **kwargs)
        if not devices.count():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        if arguments.get("device_id") is not None:
            devices.resolve(arguments["device_id"])
        dropped = {name: None for name in ("backend_options", "pg_options", "device_id") if name in arguments}
        group, store = create(**(dict(arguments) | dropped | {"backend": c10d.Backend("gloo")}))
        if isinstance(group, dist.ProcessGroup):
            _backends[group.group_name] = served
            c10d._world.pg_map[group] = (asked, store)
            c10d._world.pg_backend_config[group] = str(config)
        return group, store

    return create_group


def _placed(call: CollectiveCall) -> list[tuple[Tensor, Device, bool]]:
    """List each tensor with its device and whether it helps to choose the backend. Nested lists do not.

    A tensor that C++ made for its own use has no device yet, and is taken to be where it has to be.
    """
    return [
        (tensor, label.device, not (isinstance(value, list) and isinstance(value[0], list)))
        for value in call.arguments.values()
        for tensor in tensors_in(value)
        if (label := labels.known_label(tensor)) and label.device and "barrier" not in call.name
    ]


def _goes_to_nccl(call: CollectiveCall) -> bool:
    served = _backends.get(call.group.group_name)
    if served is None or call.name == "monitored_barrier":
        return False
    return "cpu" not in served or any(device is not CPU for _, device, _ in _placed(call))


def _guard(call: CollectiveCall) -> None:
    if _goes_to_nccl(call):
        _check_devices(call)
        _check_layout(call)


def _run(call: CollectiveCall) -> Any:
    return transport.run(call) if _goes_to_nccl(call) else call.proceed()


def _check_devices(call: CollectiveCall) -> None:
    name, placed = call.public_name, _placed(call)
    on_cpu = [tensor for tensor, device, _ in placed if device is CPU]
    if on_cpu:
        error: Exception = ValueError("Tensors must be CUDA and dense")
        if all(device is CPU for _, device, has_say in placed if has_say):
            error = RuntimeError("No backend type associated with device type cpu")
        violations.report(error, name, f"{name} over NCCL got a tensor on cpu", on_cpu)
    elif len({device for _, device, has_say in placed if has_say}) > 1:
        error = ValueError("Expecting all tensors on the same device")
        violations.report(error, name, tensors=[tensor for tensor, _, _ in placed])


def _check_layout(call: CollectiveCall) -> None:
    name = call.public_name
    for key, value in call.arguments.items():
        for tensor in tensors_in(value):
            if tensor.layout is not torch.strided:
                error = ValueError("Tensors must be CUDA and dense")
                violations.report(error, name, f"{name} over NCCL got a sparse tensor", [tensor])
            elif key in _CONTIGUOUS.get(call.name, ()) and not transport.is_contiguous(tensor):
                error = ValueError("Tensors must be contiguous")
                violations.report(error, name, f"{name} over NCCL got a tensor that is not contiguous", [tensor])


def _describe_groups_as_asked() -> None:
    group_class = dist.ProcessGroup
    device_types, name = group_class._device_types, group_class.name

    def served(group: Any) -> dict[str, str] | None:
        return _backends.get(c10d._world.pg_names.get(group, ""))

    def _device_types(group: Any) -> Any:
        kinds = served(group)
        return device_types.__get__(group) if kinds is None else [devices.parse(kind) for kind in kinds]

    group_class._device_types = property(_device_types)
    group_class.name = lambda group: name(group) if served(group) is None else "nccl"
    group_class._get_backend_name = group_class.name


def _coalesce_as_nccl() -> None:
    """gloo cannot batch calls. They run one by one, and the batch waits for those that may still be in flight."""
    group_class = dist.ProcessGroup
    start, end = group_class._start_coalescing, group_class._end_coalescing

    def is_stand_in(group: Any, device: Any) -> bool:
        return group.group_name in _backends and device.type == "cuda"

    group_class._start_coalescing = lambda group, device: (
        transport.start_batch() if is_stand_in(group, device) else start(group, device)
    )
    group_class._end_coalescing = lambda group, device: (
        transport.end_batch() if is_stand_in(group, device) else end(group, device)
    )


class _Options:
    """`ProcessGroupNCCL.Options`, for builds without NCCL. The stand-in has no use for what is set here."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.config = type("NCCLConfig", (), {})()


def install() -> None:
    if not dist.is_available():
        return
    c10d._new_process_group_helper = _create_on_gloo(c10d._new_process_group_helper)
    dist.is_nccl_available = c10d.is_nccl_available = lambda: True
    if not hasattr(dist, "ProcessGroupNCCL"):
        dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = type("ProcessGroupNCCL", (), {"Options": _Options})
        c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
    _describe_groups_as_asked()
    _coalesce_as_nccl()
    transport.install()
    interception.guards.append(_guard)
    interception.backend = _run
    interception.start()
