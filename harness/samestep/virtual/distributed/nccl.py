"""The NCCL stand-in, which accepts the calls that NCCL accepts and refuses those that it refuses."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from samestep.virtual.core import labels, violations
from samestep.virtual.core.known_devices import CPU, Device
from samestep.virtual.core.labels import Tensor
from samestep.virtual.core.operators import tensors_in
from samestep.virtual.distributed import groups, interception, messages, transport, works
from samestep.virtual.distributed.interception import CollectiveCall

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
# The calls that gloo has and NCCL lacks, each with NCCL's name for it and the summary of the finding.
_UNSUPPORTED = {
    "recv_any_source": ("recvAnysource", "recv over NCCL needs a source"),
    "allgather_coalesced": ("allgather_coalesced", "NCCL has no all_gather_coalesced"),
}
_MISSING_DTYPES = {torch.int16: "Short", torch.uint16: "UInt16", torch.uint32: "UInt32", torch.uint64: "UInt64"}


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
    served = groups.backends.get(call.group.group_name)
    if served is None or call.name == "monitored_barrier":
        return False
    return "cpu" not in served or any(device is not CPU for _, device, _ in _placed(call))


def _guard(call: CollectiveCall) -> None:
    if _goes_to_nccl(call):
        _check_devices(call)
        _check_layout(call)
        _check_support(call)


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
            elif call.name in ("send", "recv") and not messages.in_memory_order(tensor).is_contiguous():
                error = ValueError("Tensors for P2P must be non-overlapping and dense")
                violations.report(error, name, f"{name} over NCCL got a tensor with gaps or overlaps", [tensor])


def _check_support(call: CollectiveCall) -> None:
    name = call.public_name
    if call.name in _UNSUPPORTED:
        method, summary = _UNSUPPORTED[call.name]
        violations.report(NotImplementedError(f"ProcessGroupNCCL does not support {method}"), name, summary)
    for tensor in tensors_in(list(call.arguments.values())):
        if tensor.dtype in _MISSING_DTYPES:
            error = TypeError(
                f"Input tensor data type is not supported for NCCL process group: {_MISSING_DTYPES[tensor.dtype]}"
            )
            violations.report(error, name, f"{name} over NCCL got a tensor of {tensor.dtype}", [tensor])


def install() -> None:
    if not dist.is_available():
        return
    groups.install()
    works.install()
    transport.install()
    interception.guards.append(_guard)
    interception.backend = _run
    interception.start()
