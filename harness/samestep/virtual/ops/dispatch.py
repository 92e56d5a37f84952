"""The dispatch mode: it sees every operator, in backward too, applies CUDA's rules and labels the results."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.virtual.core import devices, hollow, labels, ledger, violations
from samestep.virtual.core.known_devices import CPU, META, Device
from samestep.virtual.core.labels import ORDINARY, Label, Tensor, storage_of
from samestep.virtual.core.operators import Operand, Operator, argument, tensors_in, with_argument
from samestep.virtual.core.sites import called_by_autograd, caller
from samestep.virtual.cuda import generators
from samestep.virtual.ops import kernels, rules, shapes
from samestep.virtual.ops.rules import Broken
from samestep.virtual.tensor import fakes, gradients

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_Tensor = torch.Tensor
_NO_DISPATCH = torch._C._disabled_torch_dispatch_impl
_TRACER = torch._C._TorchDispatchModeKey.PROXY
_NO_KWARGS: Kwargs = {}
# These operators are declared as views, but the label on a sparse tensor's values does not cover their results.
_SPARSE_PARTS = ("indices", "crow_indices", "col_indices", "ccol_indices", "row_indices")

# Keyed by id because an overload's hash is computed in Python. Each value keeps its overload alive.
_operators: dict[int, Operator] = {}
_thread = threading.local()


def _describe(overload: Any) -> Operator:
    operator = _operators[id(overload)] = Operator(overload)
    kernels.fill_gap(operator)
    if hollow.is_on:
        shapes.stand_in(operator)
    if operator.family in ("lift_fresh", "set"):
        operator.is_inert = operator.is_plain = False
    elif operator.family in _SPARSE_PARTS or operator.family == "zero":
        operator.is_inert, operator.allocates = False, operator.family != "zero"
    return operator


class VirtualDevices(TorchDispatchMode):  # type: ignore[misc]
    """The dispatch mode behind the virtual devices. Each thread has its own, at the bottom of its stack."""

    def __init__(self) -> None:
        super().__init__()
        self._latest = Label(CPU, None)
        self._decomposing = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # dynamo is off, and its wrapper would double the cost of a call

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or _NO_KWARGS
        try:
            operator = _operators[id(func)]
        except KeyError:
            operator = _describe(func)
        for kind in types:
            if kind.__torch_dispatch__ is not _NO_DISPATCH:
                # A subclass such as DTensor unwraps itself and comes back. Fake tensors have nothing inside.
                return func._op(*args, **kwargs) if fakes.in_use() else NotImplemented
        if operator.is_inert:
            return operator.call(*args, **kwargs)
        device = _shared_device(operator, args, kwargs) if operator.is_plain else None
        if device is None:
            return self._run_with_care(operator, args, kwargs)
        result = operator.call(*args, **kwargs)
        if operator.allocates:
            self._latest = label = Label(device, caller())
            _label_new(result, label)
        return result

    def _run_with_care(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        if fakes.in_use():
            return operator.overload._op(*args, **kwargs)
        if operator.takes_device and torch._C._get_dispatch_mode(_TRACER) is not None:
            return self._run_beneath_tracer(operator, args, kwargs)
        operands, unplaced = _operands(operator, args, kwargs)
        if operator.namespace == "c10d":
            return operator.call(*args, **kwargs)  # `nccl` has its own rules
        if operator.namespace == "_c10d_functional" and operator.composite_key is not None and operator.allocates:
            return self._decompose(operator, args, kwargs, operands)  # so that its copy of the input has a device
        if operator.family == "set":
            return _set(operator, args, kwargs, operands)
        present = {operand.device for operand in operands}
        if operator.python_key is not None and present - {CPU} and META not in present:
            return self._run_in_view(operator, operator.python_key, args, kwargs)
        device = next(iter(present), None)
        if len(present) > 1:
            if META in present:
                return _run_with_meta(operator, args, kwargs, operands)
            rule = rules.rule_for(operator)
            if rule is None and operator.parts_key is not None:
                return self._decompose(operator, args, kwargs, operands)
            device = self._apply(rule or rules.scalars_pass, operator, operands)
        label = Label(device, caller())
        if operator.takes_device and (asked := argument(operator, args, kwargs, "device")) is not None:
            target = devices.carried(asked)
            if target is not None or device is META:
                label.device = target or CPU
                label.verb = "moved" if operator.family in ("to_copy", "to") else "made"
            if asked.type == "cuda" and operator.family == "to_copy":
                gradients.route_back(operands, target)  # a traced graph calls the operator, and not `Tensor.to`
            args, kwargs = with_argument(operator, args, kwargs, "device", META if target is META else CPU)
        if operator.takes_device and label.device in ledger.accounts:
            ledger.accounts[label.device].require(_bytes_asked_for(operator, args, kwargs))
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if label.device is None:
            label.presumed = self._presume(label, unplaced)
        else:
            _settle(operator, unplaced, label)
            self._latest = label
        if operator.is_random:
            result = generators.draw(operator, args, kwargs, label.device or label.presumed)
        else:
            result = operator.call(*args, **kwargs)
        if len(present) > 1 and operator.name.startswith("_foreach_"):
            for made, source in zip(result or (), args[0] if isinstance(args[0], list) else args[1], strict=False):
                _label_new(made, Label(labels.device_of(source), label.site))
        elif operator.family == "lift_fresh":
            labels.attach(result, label)
        elif operator.allocates:
            _label_new(result, label)
        for operand in operands:
            if operand.parameter.written and operand.tensor.layout is not torch.strided:
                _label_new(operand.tensor, label)  # a sparse tensor changes in place by taking new storages
            elif operand.parameter.written and operator.resizes:
                storage = labels.holder(operand.tensor)
                if storage is not None:
                    labels.rebook(storage, storage.nbytes())
        return result

    def _run_beneath_tracer(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Let `make_fx` record the device that was asked for. Its mode comes last, when that has become the CPU."""
        tracer = torch._C._unset_dispatch_mode(_TRACER)
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return tracer.__torch_dispatch__(operator.overload, (), args, kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)
            torch._C._set_dispatch_mode(tracer)

    def _apply(self, rule: rules.Rule, operator: Operator, operands: Sequence[Operand]) -> Device:
        try:
            device = rule(operator, operands)
        except Broken as broken:
            if self._decomposing:
                raise
            if not _is_artefact_of_backward(operator, operands):
                _report(operator, broken)
            device = next((item.device for item in operands if item.parameter.written), rules.leading_device(operands))
        gradients.route_back(operands, device)
        return device

    def _run_in_view(self, operator: Operator, key: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run one kernel of an operator with this mode on, so that the tensors which it makes get their devices."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return operator.overload._op_dk(key, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _decompose(self, operator: Operator, args: Args, kwargs: Kwargs, operands: Sequence[Operand]) -> Any:
        """Run a composite operator with its parts in view, since on CUDA it is they that check devices."""
        outer, self._decomposing = self._decomposing, True
        try:
            result = self._run_in_view(operator, operator.parts_key or operator.composite_key, args, kwargs)
            failure = None
        except Broken as broken:
            if outer:
                raise
            failure = broken
        finally:
            self._decomposing = outer
        if failure is not None:
            if not _is_artefact_of_backward(operator, operands):
                failure.tensors = [operand.tensor for operand in operands]
                _report(operator, failure)
            result = operator.call(*args, **kwargs)
        device = rules.leading_device(operands)
        for made in tensors_in(result):
            known = labels.known_label(made)
            if known is None or known.device is None:
                labels.place(made, device)
        gradients.route_back(operands, next(map(labels.device_of, tensors_in(result)), device))
        return result

    def _presume(self, label: Label, unplaced: Sequence[tuple[bool, Tensor]]) -> Device:
        """The likeliest device for a tensor that C++ made on its own: that of the work it is in the middle of."""
        if unplaced:
            return labels.label_of(unplaced[0][1]).presumed
        same_call = self._latest.site == label.site
        return self._latest.device if same_call or torch._C._current_graph_task_id() != -1 else CPU


def _bytes_asked_for(operator: Operator, args: Args, kwargs: Kwargs) -> int:
    """Return the least that a factory will take. One that does not fit must fail before it fills the host's memory."""
    size = argument(operator, args, kwargs, "size")
    if size is None or "stride" in operator.positions or kwargs.get("layout") not in (None, torch.strided):
        return 0
    dtype = kwargs.get("dtype") or getattr(args[0], "dtype", None) or torch.get_default_dtype()
    return math.prod(size) * (
        1 if "fill_value" in operator.positions and not kwargs.get("dtype") else int(dtype.itemsize)
    )


def _run_with_meta(operator: Operator, args: Args, kwargs: Kwargs, operands: Sequence[Operand]) -> Any:
    """C++ can tell meta from the rest, so it applies the rules itself."""
    result = operator.call(*args, **kwargs)
    device = rules.leading_device([operand for operand in operands if operand.device is not META])
    for made in tensors_in(result):
        if labels.device_of(made) is not META:
            _label_new(made, Label(device, caller()))
    return result


def _shared_device(operator: Operator, args: Args, kwargs: Kwargs) -> Device | None:
    """The one device that all tensors are known to be on, if there is one. This is the hot path."""
    shared = None
    given = len(args)
    try:
        for position in operator.tensor_positions:
            if position >= given:
                break
            value = args[position]
            for tensor in value if type(value) is list else (value,):
                if type(tensor) in ORDINARY:
                    device = storage_of(tensor).virtual_label.device
                    if device is None or (shared is not None and device is not shared):
                        return None
                    shared = device
                elif isinstance(tensor, _Tensor):
                    return None
    except (AttributeError, RuntimeError):
        return None
    if operator.tensor_keywords and any(kwargs.get(name) is not None for name in operator.tensor_keywords):
        return None
    return shared


def _operands(operator: Operator, args: Args, kwargs: Kwargs) -> tuple[list[Operand], list[tuple[bool, Tensor]]]:
    """The tensors that have a device, and those that have none yet, each with whether it is written to."""
    operands: list[Operand] = []
    unplaced: list[tuple[bool, Tensor]] = []
    for parameter in operator.tensors:
        value = args[parameter.position] if parameter.position < len(args) else kwargs.get(parameter.name)
        listed = isinstance(value, (list, tuple))
        for item, tensor in enumerate(tensors_in(value)):
            label = labels.known_label(tensor)
            if label is None:
                label = labels.label_of(tensor)
                labels.attach(tensor, label)  # from here on, a storage without a label is a new one
            if label.device is None:
                unplaced.append((parameter.written, tensor))
            else:
                operands.append(Operand(parameter, item if listed else None, tensor, label.device))
    return operands, unplaced


def _label_new(result: Any, label: Label) -> None:
    if isinstance(result, _Tensor):
        try:
            storage = (
                storage_of(result) if type(result) is _Tensor else None if fakes.in_use() else labels.holder(result)
            )
        except RuntimeError:
            storage = labels.holder(result)
        if storage is not None and not hasattr(storage, "virtual_label"):
            labels.mark(storage, label)
    elif isinstance(result, (list, tuple)):
        for item in result:
            _label_new(item, label)


def _settle(operator: Operator, unplaced: Sequence[tuple[bool, Tensor]], label: Label) -> None:
    """A tensor without a device takes that of the first operator that writes to it."""
    for written, tensor in unplaced:
        if written:
            before = labels.label_of(tensor)
            # A copy can cross devices, so it is evidence only inside the call that made its target.
            telling = operator.family != "copy" or before.site == label.site or called_by_autograd()
            labels.attach(tensor, Label(label.device if telling else before.presumed, before.site))


def _set(operator: Operator, args: Args, kwargs: Kwargs, operands: Sequence[Operand]) -> Any:
    """`set_` swaps the storage, and with it the label, so the devices must match."""
    target, before = args[0], labels.label_of(args[0])
    source = args[1] if len(args) > 1 else None
    if source is not None and before.device is not None:
        theirs = labels.label_of(source) if isinstance(source, _Tensor) else labels.storage_label(source)
        if theirs.device is not None and theirs.device is not before.device and theirs.device is not META:
            error = RuntimeError(rules.storage_mismatch(before.device, theirs.device))
            summary = f"set_ got a tensor on {before.device} and a storage on {theirs.device}"
            violations.report(error, "set", summary, [operand.tensor for operand in operands])
    result = operator.call(*args, **kwargs)
    if source is None:
        labels.attach(target, before)
    return result


def _is_artefact_of_backward(operator: Operator, operands: Sequence[Operand]) -> bool:
    """Derivative formulas move small tensors and gradients with calls that do nothing between CPU tensors."""
    if not called_by_autograd():
        return False
    node = torch._C._current_autograd_node()
    sums_gradients = operator.family == "add" and "AccumulateGrad" not in (node.name() if node else "")
    # DDP's reducer fills buckets that it sorted by the devices that C++ sees.
    fills_bucket = any(operand.name == "out" for operand in operands)
    return (
        sums_gradients or fills_bucket or len({operand.device for operand in operands if operand.tensor.dim() > 0}) < 2
    )


def _report(operator: Operator, broken: Broken) -> None:
    error = RuntimeError(str(broken))
    error.__suppress_context__ = True
    violations.report(error, operator.family, tensors=broken.tensors)


def _watch_this_thread() -> None:
    _thread.mode = VirtualDevices()  # older releases free a mode as they pop it, unless something else holds it
    torch._C._push_on_torch_dispatch_stack(_thread.mode)


def _skip_custom_rules() -> None:
    """Skip the registry of per-mode rules that torch consults before every call. It has none for this mode."""
    registry = sys.modules.get("torch._library.simple_registry")
    find = getattr(registry, "find_torch_dispatch_rule", None)
    if find is not None:
        vars(registry)[find.__name__] = lambda op, mode: None if mode is VirtualDevices else find(op, mode)


def forget_operators() -> None:
    _operators.clear()


def install() -> None:
    _skip_custom_rules()
    _watch_this_thread()
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    devices.unwatched_threads.update(dict.fromkeys((thread.ident for thread in others), _watch_this_thread))
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    # Modes belong to a thread, and libraries load weights, pin batches and run replicas in threads of their own.
    def start_with_devices(thread: threading.Thread) -> None:
        devices.unwatched_threads.pop(threading.get_ident(), None)  # the id of an older thread that has ended
        _watch_this_thread()
        try:
            start(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = start_with_devices  # type: ignore[attr-defined]
