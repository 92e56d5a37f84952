"""NCCL's collectives, built from the few gloo primitives that every torch release has.

NCCL counts elements where gloo compares shapes, and knows more reductions and dtypes. Each collective here has
finished when it returns, because a program may rely on stream order and never wait for the work.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from samestep.virtual.core.known_devices import CPU
from samestep.virtual.core.labels import Tensor
from samestep.virtual.distributed.interception import CollectiveCall

Work = Any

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


def _finished(work: Work) -> Work:
    work.wait()
    return work


def _allreduce(gloo: _Gloo, tensor: Tensor) -> Work:
    reduction = gloo.reduction or "SUM"
    if reduction in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{reduction} with NCCL")
    values = tensor if tensor.dtype in _GLOO_REDUCES and tensor.is_contiguous() else None
    if tensor.dtype is torch.bool:
        if reduction == "AVG":
            raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
        values, reduction = tensor.contiguous().view(torch.uint8), "MAX" if reduction == "SUM" else reduction
    elif values is None:
        values = (tensor if tensor.dtype in _GLOO_REDUCES else tensor.double()).contiguous()
    if reduction == "PREMUL_SUM":
        values.mul_(_premultiplier[0])
    elif reduction == "AVG" and values.is_floating_point():
        values.div_(gloo.size)  # first, as NCCL does, so that half precision does not overflow
    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, "SUM" if reduction in ("AVG", "PREMUL_SUM") else reduction)
    work = _finished(gloo.backend.allreduce([values], options))
    if reduction == "AVG" and not values.is_floating_point():
        values.div_(gloo.size, rounding_mode="trunc")
    if values is not tensor:
        tensor.copy_(values)
    return work


def _exchange(gloo: _Gloo, outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None]) -> Work:
    """Send `inputs[r]` to each rank r and receive `outputs[r]` from it. None sends or receives nothing."""
    sent = [_bytes(tensor) for tensor in inputs if tensor is not None]
    sending = [0 if tensor is None else tensor.nbytes for tensor in inputs]
    receiving = [0 if tensor is None else tensor.nbytes for tensor in outputs]
    received = _empty(sum(receiving), dtype=torch.uint8, device=CPU)
    outgoing = _cat(sent) if sent else received[:0]
    work = _finished(
        gloo.backend.alltoall_base(received, outgoing, receiving, sending, dist.distributed_c10d.AllToAllOptions())
    )
    for target, data in zip(outputs, received.split(receiving), strict=True):
        if target is not None and target.numel():
            _fill(target, data.clone() if data.storage_offset() % target.element_size() else data)
    return work


def _require(condition: bool, error: type[Exception], message: str) -> None:
    if not condition:
        raise error(message)


def _one_per_rank(gloo: _Gloo, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    message = f"Tensor list input to scatter/gather must match number of collective participants ({gloo.size})"
    _require(len(tensors) == gloo.size, ValueError, message)
    return tensors


def _broadcast(gloo: _Gloo, tensors: list[Tensor]) -> Work:
    options = dist.BroadcastOptions()
    options.rootRank = gloo.root
    tensor = tensors[0]
    data = tensor if tensor.dtype in _GLOO_REDUCES and tensor.is_contiguous() else _bytes(tensor)
    work = _finished(gloo.backend.broadcast([data], options))
    if data.data_ptr() != tensor.data_ptr():
        _fill(tensor, data)
    return work


def _allreduce_each(gloo: _Gloo, tensors: list[Tensor]) -> Work:
    return [_allreduce(gloo, tensor) for tensor in tensors][-1]


def _reduce(gloo: _Gloo, tensors: list[Tensor]) -> Work:
    return _allreduce(gloo, tensors[0] if gloo.rank == gloo.root else tensors[0].clone())


def _allgather(gloo: _Gloo, outputs: list[list[Tensor]], inputs: list[Tensor]) -> Work:
    return _exchange(gloo, _one_per_rank(gloo, outputs[0]), [inputs[0]] * gloo.size)


def _allgather_base(gloo: _Gloo, output: Tensor, tensor: Tensor) -> Work:
    _require(output.dtype is tensor.dtype, TypeError, "output tensor must have the same type as input tensor")
    message = "output tensor size must be equal to world_size times input tensor size"
    _require(output.numel() == tensor.numel() * gloo.size, ValueError, message)
    rows = output.contiguous().view(gloo.size, tensor.numel())
    work = _exchange(gloo, rows.unbind(), [tensor] * gloo.size)
    if not output.is_contiguous():
        output.copy_(rows.view(output.shape))
    return work


def _reduce_scatter(gloo: _Gloo, outputs: list[Tensor], inputs: list[list[Tensor]]) -> Work:
    parts = _one_per_rank(gloo, inputs[0])
    total = _cat([part.reshape(-1) for part in parts])
    work = _allreduce(gloo, total)
    outputs[0].copy_(total.split([part.numel() for part in parts])[gloo.rank].view(outputs[0].shape))
    return work


def _reduce_scatter_base(gloo: _Gloo, output: Tensor, tensor: Tensor) -> Work:
    _require(output.dtype is tensor.dtype, TypeError, "input tensor must be the same type as the output tensor.")
    message = "input tensor must be the same size as output size times world size"
    _require(tensor.numel() == output.numel() * gloo.size, ValueError, message)
    return _reduce_scatter(gloo, [output], [list(tensor.reshape(gloo.size, output.numel()))])


def _only_root(gloo: _Gloo, tensor: Tensor) -> list[Tensor | None]:
    return [tensor if rank == gloo.root else None for rank in range(gloo.size)]


def _on_root(gloo: _Gloo, lists: list[list[Tensor]]) -> Sequence[Tensor | None]:
    return _one_per_rank(gloo, lists[0]) if gloo.rank == gloo.root else [None] * gloo.size


def _gather(gloo: _Gloo, outputs: list[list[Tensor]], inputs: list[Tensor]) -> Work:
    return _exchange(gloo, _on_root(gloo, outputs), _only_root(gloo, inputs[0]))


def _scatter(gloo: _Gloo, outputs: list[Tensor], inputs: list[list[Tensor]]) -> Work:
    return _exchange(gloo, _only_root(gloo, outputs[0]), _on_root(gloo, inputs))


def _gather_into_tensor(gloo: _Gloo, output: Tensor, tensor: Tensor) -> Work:
    return _gather(gloo, [list(output.view(gloo.size, -1))] if gloo.rank == gloo.root else [], [tensor])


def _pairwise(collective: Callable[[_Gloo, Tensor, Tensor], Work]) -> Callable[..., Work]:
    return lambda gloo, outputs, inputs: [collective(gloo, *pair) for pair in zip(outputs, inputs, strict=True)][-1]


#: These functions take the arguments that precede the process group. Other collectives run on gloo as they are.
_COLLECTIVES: dict[str, Callable[..., Work]] = {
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
}


class _Batch(dist.Work):  # type: ignore[misc]
    """The work that stands for a batch of coalesced sends and receives."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[Work] = []

    def wait(self, timeout: Any = None) -> bool:
        while self.messages:
            self.messages.pop().wait()
        return True


_batches: list[_Batch] = []


def start_batch() -> None:
    _batches.append(_Batch())


def end_batch() -> Work:
    return _batches.pop()


def run(call: CollectiveCall) -> Any:
    collective = _COLLECTIVES.get(call.name)
    if collective is None or ("reduce_op" in call.arguments and call.reduction is None):
        result = call.proceed()
        work = dist.Work.unbox(result[1] if call.returns_outputs else result)
        if not call.name.startswith(("send", "recv")):
            work.wait()
        elif _batches:
            _batches[-1].messages.append(work)
        return result
    values = list(call.arguments.values())[: list(call.arguments).index("process_group")]
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        work = collective(_Gloo(call), *values).boxed()
    return (values[0], work) if call.returns_outputs else work


def install() -> None:
    make = dist._make_nccl_premul_sum

    @functools.wraps(make)
    def make_premul_sum(factor: Any) -> Any:
        _premultiplier[0] = factor
        return make(factor)

    dist._make_nccl_premul_sum = make_premul_sum
