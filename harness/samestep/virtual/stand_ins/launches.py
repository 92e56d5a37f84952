"""What all stand-ins for kernels share: the checks of their arguments, and the conditions that they run under."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from samestep.virtual.core import hollow, violations
from samestep.virtual.core.labels import Tensor


@contextlib.contextmanager
def inside_kernel() -> Iterator[None]:
    """Hide operators from autograd, autocast and the virtual devices, none of which sees into a real kernel.

    Tensors that are made inside have no device and take none of its memory, so results are allocated beforehand.
    """
    with torch.no_grad(), torch._C._DisableAutocast(), torch._C._DisableTorchDispatch():
        yield


def is_skipped(tensors: Iterable[Tensor]) -> bool:
    """Whether a kernel has a hollow tensor, and so nothing to compute. Its results have been allocated by then."""
    return hollow.is_on and any(map(hollow.is_hollow, tensors))


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def require_memory(kernel: str, tensors: Sequence[Tensor]) -> None:
    """A kernel follows raw pointers, and a wrapper such as DTensor has none. CUDA would fail, and the CPU crash."""
    for tensor in tensors:
        has_memory = not tensor.numel() or (not hasattr(tensor, "__tensor_flatten__") and tensor.data_ptr())
        require(has_memory, f"{kernel} got a {type(tensor).__name__} without memory of its own")


def require_one_gpu(kernel: str, tensors: Sequence[Tensor]) -> None:
    """Report a misplaced tensor unless all are on the same GPU."""
    devices = list(dict.fromkeys(tensor.device for tensor in tensors))
    if len(devices) > 1 or devices[0].type != "cuda":
        summary = f"{kernel} needs its tensors on one GPU, and got them on {' and '.join(map(str, devices))}"
        violations.report(RuntimeError(summary), kernel, summary, tensors)
    require_memory(kernel, tensors)
