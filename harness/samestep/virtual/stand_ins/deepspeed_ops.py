"""DeepSpeed's optimizers keep their Python code. These classes replace the extensions that it would compile."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from samestep.records import changes
from samestep.virtual.core import hollow, violations
from samestep.virtual.core.labels import Tensor
from samestep.virtual.core.refusals import refuse
from samestep.virtual.stand_ins.launches import inside_kernel, require, require_memory, require_one_gpu

_ADVICE = "Turn off the part of the DeepSpeed config that needs it."


@contextlib.contextmanager
def _in_fp32(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Yield each tensor's values in fp32, and round them back once at the end, as the kernels do.

    A hollow run has no values to update.
    """
    with inside_kernel():
        stored = [tensor.new_ones(1) if hollow.is_on else tensor.data for tensor in tensors]
        wide = [tensor.float() for tensor in stored]
        yield wide
        for tensor, values in zip(stored, wide, strict=True):
            if values is not tensor:
                tensor.copy_(values)


def _adam(tensors: Sequence[Tensor], step: int, settings: Sequence[Any], is_decoupled: bool, scale: float = 1) -> None:
    rate, beta1, beta2, epsilon, decay, corrects_bias = settings
    corrections = [1 - beta**step if corrects_bias else 1 for beta in (beta1, beta2)]
    with _in_fp32(*tensors) as (weight, gradient, mean, square):
        gradient = gradient * scale
        if decay and is_decoupled:
            weight *= 1 - rate * decay
        elif decay:
            gradient += decay * weight
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        weight -= rate / corrections[0] * mean / ((square / corrections[1]).sqrt() + epsilon)


def _lion(tensors: Sequence[Tensor], settings: Sequence[float], is_rising: Callable[[Tensor], Tensor]) -> None:
    rate, beta1, beta2, decay = settings
    with _in_fp32(*tensors) as (weight, gradient, mean):
        signs = is_rising(mean.lerp(gradient, 1 - beta1)).float() * 2 - 1
        weight.mul_(1 - rate * decay).sub_(rate * signs)
        mean.lerp_(gradient, 1 - beta2)


def _on_one_gpu(kernel: str, lists: Sequence[Sequence[Tensor]]) -> Iterator[tuple[Tensor, ...]]:
    """Check the lists of a fused kernel, and yield each weight with its gradient and its state."""
    tensors = [tensor for each in lists for tensor in each]
    require_one_gpu(kernel, tensors)
    for tensor in tensors:
        is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
        require(is_dense, "A tensor was not contiguous.")
    for gradient, weight, *state in zip(*lists, strict=True):
        require(all(tensor.numel() == gradient.numel() for tensor in (weight, *state)), "Size mismatch")
        yield weight, gradient, *state


def _on_cpu(kernel: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The real kernel would follow a GPU's pointer on the host, and crash."""
    if any(tensor.is_cuda for tensor in tensors):
        summary = f"{kernel} needs its tensors on the CPU, and got one on a GPU"
        violations.report(RuntimeError(summary), kernel, summary, tensors)
    require_memory(kernel, tensors)
    return tensors


def _do_nothing(*args: Any) -> int:
    return 0


class _Extension:
    """An extension of DeepSpeed, whose methods take the arguments of the C++ functions of the same names."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return refuse(f"The function {name} of DeepSpeed's {self._name}", _ADVICE)


class _FusedAdam(_Extension):
    def multi_tensor_adam(self, chunk: int, flag: Tensor, lists: Any, *settings: Any) -> None:
        rate, beta1, beta2, epsilon, step, is_decoupled, corrects_bias, decay = settings
        for tensors in _on_one_gpu("multi_tensor_adam", lists):
            _adam(tensors, step, (rate, beta1, beta2, epsilon, decay, corrects_bias), is_decoupled)


class _FusedLion(_Extension):
    def multi_tensor_lion(self, chunk: int, flag: Tensor, lists: Any, *settings: Any) -> None:
        rate, beta1, beta2, _, decay = settings
        for tensors in _on_one_gpu("multi_tensor_lion", lists):
            _lion(tensors, (rate, beta1, beta2, decay), lambda direction: direction > 0)


class _FusedLamb(_Extension):
    def lamb(self, weight: Tensor, copy: Tensor, mean: Tensor, square: Tensor, gradient: Tensor, *settings: Any) -> Any:
        rate, beta1, beta2, most, least, epsilon, scale, step, is_outside_root, corrects_bias, decay = settings
        require_one_gpu("lamb", [weight, mean, square, gradient])
        rate *= math.sqrt(1 - beta2**step) / (1 - beta1**step) if corrects_bias else 1
        with _in_fp32(weight, gradient, mean, square) as (values, gradient, mean, square):
            mean.lerp_(gradient / scale, 1 - beta1)
            square.lerp_((gradient / scale) ** 2, 1 - beta2)
            update = mean / (square.sqrt() + epsilon if is_outside_root else (square + epsilon).sqrt()) + decay * values
            norms = float(values.norm()), float(update.norm())
            trust = min(max(norms[0] / norms[1], least), most) if all(norms) else 1.0
            values -= rate * trust * update
        if copy.numel():
            copy.copy_(weight)
        return weight.new_full((1,), trust, dtype=torch.float32)


class _CpuAdam(_Extension):
    destroy_adam = staticmethod(_do_nothing)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._is_decoupled: dict[int, bool] = {}

    def create_adam(self, optimizer: int, *settings: Any) -> None:
        self._is_decoupled[optimizer] = settings[5]

    def adam_update(self, optimizer: int, step: int, *arguments: Any) -> None:
        self.adam_update_scaled(optimizer, step, *arguments, 1.0)

    def adam_update_scaled(self, optimizer: int, step: int, *arguments: Any) -> None:
        settings, tensors, scale = arguments[:6], arguments[6:10], arguments[10]
        _adam(_on_cpu("adam_update", tensors), step, settings, self._is_decoupled[optimizer], scale)

    def adam_update_copy(self, optimizer: int, step: int, *arguments: Any) -> None:
        self.adam_update_scaled_copy(optimizer, step, *arguments[:10], 1.0, arguments[10])

    def adam_update_scaled_copy(self, optimizer: int, step: int, *arguments: Any) -> None:
        self.adam_update_scaled(optimizer, step, *arguments[:11])
        arguments[11].copy_(arguments[6])

    def adam_copy_supported(self) -> bool:
        return True

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_block_numel(self) -> int:
        return 1


class _CpuLion(_Extension):
    create_lion = destroy_lion = staticmethod(_do_nothing)

    def lion_update(self, optimizer: int, step: int, *arguments: Any) -> None:
        _lion(_on_cpu("lion_update", arguments[4:]), arguments[:4], lambda direction: ~direction.signbit())


class _CpuAdagrad(_Extension):
    create_adagrad = destroy_adagrad = staticmethod(_do_nothing)

    def adagrad_update(
        self, optimizer: int, step: int, rate: float, epsilon: float, decay: float, *tensors: Any
    ) -> None:
        with _in_fp32(*_on_cpu("adagrad_update", tensors)) as (weight, gradient, square):
            gradient = gradient + decay * weight
            square += gradient * gradient
            weight -= rate * gradient / (square.sqrt() + epsilon)


_EXTENSIONS = {
    name: kind(name)
    for name, kind in {
        "fused_adam": _FusedAdam,
        "fused_lamb": _FusedLamb,
        "fused_lion": _FusedLion,
        "cpu_adagrad": _CpuAdagrad,
        "cpu_adam": _CpuAdam,
        "cpu_lion": _CpuLion,
    }.items()
}


def stand_in(builders: ModuleType) -> None:
    load = builders.OpBuilder.load

    @functools.wraps(load)
    def load_or_stand_in(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if builder.name in _EXTENSIONS:
            changes.note(f"DeepSpeed's {builder.name} was computed with plain torch operators.")
            return _EXTENSIONS[builder.name]
        if any(str(source).endswith(".cu") for source in builder.sources()):
            refuse(f"DeepSpeed's CUDA extension {builder.name}", _ADVICE)()
        return load(builder, *args, **kwargs)

    builders.OpBuilder.load = load_or_stand_in
