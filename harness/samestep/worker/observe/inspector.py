"""Watching a rank closely enough to say at which stage, module and line it parts from another run."""

from __future__ import annotations

import contextlib
import functools
import numbers
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from samestep.records.inspection import Call, CallKind, Factor, InspectedStep, ModuleSums, Place, Purpose
from samestep.virtual.core.operators import SIXTEEN_BITS
from samestep.worker.hooks import around
from samestep.worker.observe import places
from samestep.worker.observe.parts import plain_name

#: Operations by their names without underscores, each with the power of its constant by which it multiplies.
_SCALINGS = {
    **dict.fromkeys(("mul", "rmul", "imul", "multiply", "foreach_mul"), 1),
    **dict.fromkeys(("div", "idiv", "truediv", "itruediv", "divide", "true_divide", "foreach_div"), -1),
}
_WRITES = ("add_", "addcmul_", "copy_", "div_", "lerp_", "mul_", "sub_", "__iadd__", "__imul__", "__isub__")
#: The nodes of a graph that a scalar passes through on its way to being the loss.
_SCALAR_NODES = ("Mul", "Div", "Add", "Sub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Alias")
_MOST_NODES = 64

_Phase = Literal["idle", "forward", "backward", "after backward", "optimizer"]


class Inspector(TorchFunctionMode):  # type: ignore[misc]
    """Fills `steps` from the moment that it is installed. It sees every call of torch, and changes none."""

    def __init__(self, steps: list[InspectedStep], steps_taken: Callable[[], int], purpose: Purpose) -> None:
        super().__init__()
        self._steps, self._steps_taken, self._purpose = steps, steps_taken, purpose
        self._phase: _Phase = "idle"
        self._names: dict[torch.nn.Module, str] = {}
        self._weights: set[int] = set()
        self._running: list[torch.nn.Module] = []
        self._inside_ddp: set[int] = set()
        self._forward_stack: places.Stack = {}
        self._no_sync_stack: places.Stack = {}

    def install(self) -> None:
        register_module_forward_pre_hook(self._before_forward)
        register_module_forward_hook(self._after_forward, always_call=True)
        register_optimizer_step_pre_hook(lambda *_: self._enter("optimizer"))
        register_optimizer_step_post_hook(lambda *_: self._enter("idle"))
        around(torch.autograd, "_engine_run_backward", self._backward)
        around(torch.distributed, "all_reduce", self._all_reduce)
        around(torch.optim.lr_scheduler.LRScheduler, "step", self._step_scheduler)
        around(DistributedDataParallel, "__init__", self._wrap_in_ddp)
        around(DistributedDataParallel, "no_sync", self._no_sync)
        around(DistributedDataParallel, "register_comm_hook", self._replace_reduction)
        for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):
            around(torch.nn.utils, name, self._clip)
        self.__enter__()

    @property
    def _now(self) -> InspectedStep:
        while len(self._steps) <= self._steps_taken():
            self._steps.append(InspectedStep())
        return self._steps[self._steps_taken()]

    def _enter(self, phase: _Phase) -> None:
        self._phase = phase

    def _note(self, kind: CallKind, place: Place | None, value: float | None = None) -> None:
        if place and (call := Call(kind, place, value)) not in self._now.calls:
            self._now.calls.append(call)

    def _in_the_loop(self) -> Place | None:
        return places.in_shared_call(places.stack(), self._forward_stack)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        is_watched = bool(self._names and args) and self._phase != "optimizer" and name != "__get__"
        looks_for_nan = is_watched and self._purpose == "nan" and "empty" not in name and not _has_nan(args)
        result = function(*args, **(kwargs or {}))
        if is_watched:
            # What cannot be read, such as a tensor without data, explains nothing and must not end the run.
            with contextlib.suppress(RuntimeError, TypeError, ZeroDivisionError):
                self._observe(name, args, kwargs or {}, result)
            if looks_for_nan and _has_nan([result]) and not any(call.kind == "makes NaN" for call in self._now.calls):
                self._note("makes NaN", places.caller())
                self._now.nan_in_backward = self._phase != "forward"
                self._now.nan_module = self._names.get(self._running[-1]) if self._running else None
        return result

    def _observe(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        is_tensor, is_gradient = torch.is_tensor(result), self._phase in ("backward", "after backward")
        if name in _WRITES and type(result) is torch.Tensor and result.data_ptr() in self._weights:
            self._note("writes weights", places.direct_caller())
        if power := _SCALINGS.get(name.strip("_")):
            self._note_scaling(args, power, result)
        elif is_tensor and result.grad_fn is not None:
            is_mean = name == "mean" or kwargs.get("reduction") == "mean"
            if is_mean and result.numel() == 1 and getattr(args[0], "numel", lambda: 1)() > 1:
                result.grad_fn.metadata["factor"] = Factor("mean", None, places.caller())
        elif (
            is_gradient and is_tensor and result.dtype in SIXTEEN_BITS and getattr(args[0], "dtype", 0) == torch.float32
        ):
            self._note("rounds to 16 bits", places.direct_caller())

    def _note_scaling(self, args: Any, power: int, result: Any) -> None:
        operands = args[1:2] if power < 0 else args[1::-1]
        constant = next((operand for operand in operands if _is_constant(operand)), None)
        if constant is None or (value := float(constant) ** power) == 1:
            return
        is_scalar = torch.is_tensor(result) and result.numel() == 1
        if torch.is_tensor(result) and result.grad_fn is not None:
            if is_scalar:
                is_count = power < 0 and torch.is_tensor(constant)
                origin = places.origin_of(constant) if is_count else None
                factor = Factor("count" if is_count else "constant", value, places.caller(), origin)
                result.grad_fn.metadata["factor"] = factor
        elif self._phase == "backward":
            self._note("scales in backward", places.direct_caller(), value)
        elif is_scalar:
            self._note("scales a number", places.direct_caller(), value)
        elif self._phase == "after backward":
            self._note("scales after backward", places.direct_caller(), value)

    def _before_forward(self, module: Any, inputs: Any) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        self._running.append(module)
        if len(self._running) > 1 or self._phase == "backward":
            return
        with torch._C.DisableTorchFunction():
            if module not in self._names:
                self._names = {part: plain_name(name) for name, part in module.named_modules()} | self._names
            parameters = [p for p in module.parameters() if type(p) is torch.nn.Parameter]
            self._weights.update(p.data_ptr() for p in parameters if p.numel())
        self._phase = "forward"
        if not torch.is_grad_enabled() or not any(parameter.requires_grad for parameter in module.parameters()):
            return
        self._forward_stack = places.stack()
        # Only a step's last forward pass decides whether its gradient is reduced.
        self._now.calls[:] = [c for c in self._now.calls if c.kind not in ("skips the reduction", "bypasses DDP")]
        if isinstance(module, DistributedDataParallel) and not module.require_backward_grad_sync:
            self._note("skips the reduction", places.in_shared_call(self._no_sync_stack, self._forward_stack))
        elif id(module) in self._inside_ddp:
            self._note("bypasses DDP", places.caller())

    def _after_forward(self, module: Any, inputs: Any, output: Any) -> None:
        if not self._running or self._running[-1] is not module:
            return
        self._running.pop()
        output = output[0] if isinstance(output, tuple) and output else output
        with torch._C.DisableTorchFunction():
            name = self._names.get(module)
            if name and type(output) is torch.Tensor and output.requires_grad and output.dim() > 1:
                sums = self._now.modules.setdefault(name, ModuleSums())
                output.register_hook(functools.partial(self._add_gradient, sums, _squares(output)))

    def _add_gradient(self, sums: ModuleSums, outputs: Any, gradient: Any) -> None:
        if self._phase == "backward" and gradient is not None:
            with torch._C.DisableTorchFunction():
                squares = _squares(gradient)
                sums.positions += int((squares != 0).sum())
                sums.output_squares += float(outputs[squares != 0].sum())
                sums.gradient_squares += float(squares.sum())

    def _backward(self, original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad") or self._phase == "backward" or not self._forward_stack:
            return original(roots, *args, **kwargs)
        now = self._now
        now.backward_passes += 1
        if now.backward_passes == 1:
            now.factors = list(_factors(getattr(roots[0], "grad_fn", None)))
            self._note("backward", self._in_the_loop())
        self._phase = "backward"
        try:
            with self:  # torch leaves a mode while it handles `backward`, so hooks would run unseen
                return original(roots, *args, **kwargs)
        finally:
            self._phase = "after backward"

    def _all_reduce(self, original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        total = torch.distributed.ReduceOp.SUM
        is_sum = (args[0] if args else kwargs.get("op", total)) == total
        if self._phase in ("backward", "after backward") and is_sum and tensor.numel() > 1:
            self._note("sums over ranks", places.direct_caller())
        return original(tensor, *args, **kwargs)

    def _step_scheduler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._forward_stack:
            self._now.scheduler_steps += 1
            self._note("steps a scheduler", self._in_the_loop())
        return original(*args, **kwargs)

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note("clips", self._in_the_loop())
        return original(*args, **kwargs)

    def _wrap_in_ddp(self, original: Callable[..., Any], ddp: Any, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        self._inside_ddp.update(map(id, ddp.module.modules()))

    def _no_sync(self, original: Callable[..., Any], ddp: Any) -> Any:
        self._no_sync_stack = places.stack()
        return original(ddp)

    def _replace_reduction(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note("replaces the reduction", places.direct_caller())
        return original(*args, **kwargs)


def _is_constant(operand: Any) -> bool:
    is_scalar = type(operand) is torch.Tensor and operand.numel() == 1 and not operand.requires_grad
    return is_scalar or isinstance(operand, numbers.Real)


def _has_nan(values: Any) -> bool:
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    tensors = (value for value in flat if type(value) in (torch.Tensor, torch.nn.Parameter))
    with contextlib.suppress(RuntimeError, NotImplementedError):
        return any(t.is_floating_point() and t.untyped_storage().nbytes() and bool(t.isnan().any()) for t in tensors)
    return False


def _squares(tensor: Any) -> Any:
    """The squared norm at each position."""
    return tensor.detach().cpu().double().square().sum(-1)


def _factors(root: Any) -> Iterator[Factor]:
    """`edges` holds each node with the number of the output by which the walk reached it."""
    edges = [(root, 0)] if root is not None else []
    for node, output in edges:
        factor = node.metadata.get("factor")
        if factor:
            yield factor
        if (factor and factor.kind == "mean") or len(edges) >= _MOST_NODES:
            continue
        # Wrappers such as DDP pass each of a model's outputs through a function of their own, unchanged.
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        inputs = node.next_functions[output : output + 1] if is_custom else node.next_functions
        if is_custom or node.name().startswith(_SCALAR_NODES):
            edges += [edge for edge in inputs if edge[0] is not None and edge not in edges]
