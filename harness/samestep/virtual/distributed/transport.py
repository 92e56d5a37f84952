"""NCCL's collectives, built from the few gloo primitives that every torch release has.

NCCL counts elements where gloo compares shapes, and knows more reductions and dtypes. Each collective here has
finished when it returns, because a program may rely on stream order and never wait for the work.
gloo gets only copies, since its threads let go of a tensor at a time of their own, which would blur memory figures.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from samestep.virtual.core import hollow, labels
from samestep.virtual.core.known_devices import CPU
from samestep.virtual.core.labels import Tensor
from samestep.virtual.core.operators import tensors_in
from samestep.virtual.distributed import messages, works
from samestep.virtual.distributed.interception import CollectiveCall

_empty = torch.empty
_cat = torch.cat
_GLOO_REDUCES = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.int64,
)


class _Gloo:
    """The gloo backend of one call's group, with the settings of that call."""

    def __init__(self, call: CollectiveCall) -> None:
        self.backend = call.group._get_backend(CPU)
        self.size: int = call.group.size()
        self.rank: int = call.group.rank()
        self.reduction = call.reduction
        self.root: int = call.arguments.get("root_rank", 0)
        self.arguments = call.arguments


#: The factor of the latest PREMUL_SUM, which cannot be read back from the operator's argument.
_premultiplier: list[Any] = [1.0]


def is_contiguous(tensor: Tensor) -> bool:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return bool(
        tensor.is_contiguous() or tensor.is_contiguous(memory_format=formats.get(tensor.dim(), torch.contiguous_format))
    )


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _fill(target: Tensor, data: Tensor) -> None:
    target.copy_(data.view(target.dtype).view(target.shape))


def _allreduce(gloo: _Gloo, tensor: Tensor) -> None:
    reduction = gloo.reduction or "SUM"
    if reduction in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{reduction} with NCCL")
    if tensor.dtype is torch.bool:
        if reduction == "AVG":
            raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
        dtype, reduction = torch.uint8, "MAX" if reduction == "SUM" else reduction
    else:
        dtype = tensor.dtype if tensor.dtype in _GLOO_REDUCES else torch.float64
    values = _empty(tensor.shape, dtype=dtype, device=CPU).copy_(tensor)
    if reduction == "PREMUL_SUM":
        values.mul_(_premultiplier[0])
    elif reduction == "AVG" and values.is_floating_point():
        values.div_(gloo.size)  # first, as NCCL does, so that half precision does not overflow
    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, "SUM" if reduction in ("AVG", "PREMUL_SUM") else reduction)
    gloo.backend.allreduce([values], options).wait()
    if reduction == "AVG" and not values.is_floating_point():
        values.div_(gloo.size, rounding_mode="trunc")
    tensor.copy_(values)


def _exchange(gloo: _Gloo, outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None]) -> None:
    """Send `inputs[r]` to each rank r and receive `outputs[r]` from it. None sends or receives nothing."""
    sent = [_bytes(tensor) for tensor in inputs if tensor is not None]
    sending = [0 if tensor is None else tensor.nbytes for tensor in inputs]
    receiving = [0 if tensor is None else tensor.nbytes for tensor in outputs]
    received = _empty(sum(receiving), dtype=torch.uint8, device=CPU)
    outgoing = _cat(sent) if sent else received[:0]
    gloo.backend.alltoall_base(received, outgoing, receiving, sending, dist.distributed_c10d.AllToAllOptions()).wait()
    for target, data in zip(outputs, received.split(receiving), strict=True):
        if target is not None and target.numel():
            _fill(target, data.clone() if data.storage_offset() % target.element_size() else data)


def _require(condition: bool, error: type[Exception], message: str) -> None:
    if not condition:
        raise error(message)


def _one_per_rank(gloo: _Gloo, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    message = f"Tensor list input to scatter/gather must match number of collective participants ({gloo.size})"
    _require(len(tensors) == gloo.size, ValueError, message)
    return tensors


def _broadcast(gloo: _Gloo, tensors: list[Tensor]) -> None:
    options = dist.BroadcastOptions()
    options.rootRank = gloo.root
    data = _bytes(tensors[0]).clone()
    gloo.backend.broadcast([data], options).wait()
    if gloo.rank != gloo.root:
        _fill(tensors[0], data)


def _allreduce_each(gloo: _Gloo, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        _allreduce(gloo, tensor)


def _reduce(gloo: _Gloo, tensors: list[Tensor]) -> None:
    _allreduce(gloo, tensors[0] if gloo.rank == gloo.root else tensors[0].clone())


def _allgather(gloo: _Gloo, outputs: list[list[Tensor]], inputs: list[Tensor]) -> None:
    _exchange(gloo, _one_per_rank(gloo, outputs[0]), [inputs[0]] * gloo.size)


def _allgather_base(gloo: _Gloo, output: Tensor, tensor: Tensor) -> None:
    _require(output.dtype is tensor.dtype, TypeError, "output tensor must have the same type as input tensor")
    message = "output tensor size must be equal to world_size times input tensor size"
    _require(output.numel() == tensor.numel() * gloo.size, ValueError, message)
    rows = output.contiguous().view(gloo.size, tensor.numel())
    _exchange(gloo, rows.unbind(), [tensor] * gloo.size)
    if not output.is_contiguous():
        output.copy_(rows.view(output.shape))


def _reduce_scatter(gloo: _Gloo, outputs: list[Tensor], inputs: list[list[Tensor]]) -> None:
    parts = _one_per_rank(gloo, inputs[0])
    total = _cat([part.reshape(-1) for part in parts])
    _allreduce(gloo, total)
    outputs[0].copy_(total.split([part.numel() for part in parts])[gloo.rank].view(outputs[0].shape))


def _reduce_scatter_base(gloo: _Gloo, output: Tensor, tensor: Tensor) -> None:
    _require(output.dtype is tensor.dtype, TypeError, "input tensor must be the same type as the output tensor.")
    message = "input tensor must be the same size as output size times world size"
    _require(tensor.numel() == output.numel() * gloo.size, ValueError, message)
    _reduce_scatter(gloo, [output], [list(tensor.reshape(gloo.size, output.numel()))])


def _only_root(gloo: _Gloo, tensor: Tensor) -> list[Tensor | None]:
    return [tensor if rank == gloo.root else None for rank in range(gloo.size)]


def _on_root(gloo: _Gloo, lists: list[list[Tensor]]) -> Sequence[Tensor | None]:
    return _one_per_rank(gloo, lists[0]) if gloo.rank == gloo.root else [None] * gloo.size


def _gather(gloo: _Gloo, outputs: list[list[Tensor]], inputs: list[Tensor]) -> None:
    _exchange(gloo, _on_root(gloo, outputs), _only_root(gloo, inputs[0]))


def _scatter(gloo: _Gloo, outputs: list[Tensor], inputs: list[list[Tensor]]) -> None:
    _exchange(gloo, _only_root(gloo, outputs[0]), _on_root(gloo, inputs))


def _gather_into_tensor(gloo: _Gloo, output: Tensor, tensor: Tensor) -> None:
    _gather(gloo, [list(output.view(gloo.size, -1))] if gloo.rank == gloo.root else [], [tensor])


def _parts(gloo: _Gloo, tensor: Tensor, sizes: Sequence[int] | None) -> Sequence[Tensor]:
    if not sizes:
        _require(len(tensor) % gloo.size == 0, RuntimeError, "Tensor's dim 0 does not divide equally across group size")
        sizes = [len(tensor) // gloo.size] * gloo.size
    _require(len(sizes) == gloo.size, RuntimeError, "Number of tensor splits not equal to group size")
    _require(sum(sizes) == len(tensor), RuntimeError, "Split sizes doesn't match total dim 0 size")
    return list(tensor.split(list(sizes)))


def _alltoall_base(gloo: _Gloo, output: Tensor, tensor: Tensor) -> None:
    outputs = _parts(gloo, output, gloo.arguments.get("output_split_sizes"))
    _exchange(gloo, outputs, _parts(gloo, tensor, gloo.arguments.get("input_split_sizes")))


def _pairwise(collective: Callable[[_Gloo, Tensor, Tensor], None]) -> Callable[..., None]:
    def run_each(gloo: _Gloo, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        for output, tensor in zip(outputs, inputs, strict=True):
            collective(gloo, output, tensor)

    return run_each


#: These functions take the arguments that precede the process group. Other collectives run on gloo as they are.
_COLLECTIVES: dict[str, Callable[..., None]] = {
    "broadcast": _broadcast,
    "allreduce": _allreduce_each,
    "allreduce_coalesced": _allreduce_each,
    "reduce": _reduce,
    "allgather": _allgather,
    "allgather_base": _allgather_base,
    "allgather_into_tensor_coalesced": _pairwise(_allgather_base),
    "reduce_scatter": _reduce_scatter,
    "reduce_scatter_base": _reduce_scatter_base,
    "reduce_scatter_tensor_coalesced": _pairwise(_reduce_scatter_base),
    "gather": _gather,
    "gather_into_tensor": _gather_into_tensor,
    "scatter": _scatter,
    "alltoall": _exchange,
    "alltoall_base": _alltoall_base,
}


def _outputs(call: CollectiveCall, values: list[Any], *, are_hollow: bool) -> list[Tensor]:
    """Return what NCCL's future holds. For a gather into a list, that is its one buffer with a row for each rank."""
    outputs = list(tensors_in(values[0])) or list(tensors_in(values))
    for tensor in outputs if are_hollow else ():
        hollow.declare(tensor)
    if call.name != "allgather" or len({tensor.shape for tensor in outputs}) != 1:
        return outputs
    first = outputs[0]
    if are_hollow:
        rows = hollow.make((len(outputs) * first.numel(),), (1,), first.dtype).view(len(outputs), *first.shape)
    else:
        rows = torch.stack(outputs)
    return [labels.place(rows, labels.device_of(first))]


def _has_no_values(call: CollectiveCall, tensors: list[Tensor]) -> bool:
    """All ranks must give the same answer. They know it from the sizes alone, unless theirs may differ."""
    large = [tensor for tensor in tensors if tensor.nbytes >= hollow.LARGE]
    if "alltoall" in call.name or not all(tensor.is_floating_point() for tensor in large):
        vote = _empty(1, dtype=torch.int32, device=CPU).fill_(any(map(hollow.is_hollow, large)))
        call.group._get_backend(CPU).allreduce([vote], dist.AllreduceOptions()).wait()
        return bool(vote)
    for tensor in () if large else filter(hollow.is_hollow, tensors):
        tensor.zero_()  # a small part of a hollow tensor holds garbage
    return bool(large)


def run(call: CollectiveCall) -> Any:
    collective = _COLLECTIVES.get(call.name)
    is_message = call.name in ("send", "recv")
    if not is_message and (collective is None or ("reduce_op" in call.arguments and call.reduction is None)):
        result = call.proceed()
        dist.Work.unbox(result[1] if call.returns_outputs else result).wait()
        return result
    values = list(call.arguments.values())[: list(call.arguments).index("process_group")]
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        if collective is None:
            return messages.run(call).boxed()
        are_hollow = hollow.is_on and _has_no_values(call, list(tensors_in(values)))
        if not are_hollow:
            collective(_Gloo(call), *values)
        work = works.finished(_outputs(call, values, are_hollow=are_hollow)).boxed()
    return (values[0], work) if call.returns_outputs else work


def install() -> None:
    make = dist._make_nccl_premul_sum

    @functools.wraps(make)
    def make_premul_sum(factor: Any) -> Any:
        _premultiplier[0] = factor
        return make(factor)

    dist._make_nccl_premul_sum = make_premul_sum
