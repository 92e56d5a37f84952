"""What the dispatch mode needs to know about an operator, worked out once from its schema."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._library import custom_ops

from samestep.virtual.core.known_devices import CPU, Device
from samestep.virtual.core.labels import Tensor

SIXTEEN_BITS = (torch.float16, torch.bfloat16)

_Key = torch._C.DispatchKey
_IMPLICIT = _Key.CompositeImplicitAutograd
_COMPOSITE_KEYS = (_IMPLICIT, _Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional)
_Methods, _Functions = torch._C.TensorBase, torch._C._VariableFunctions
#: torch's own bindings of the most frequent operators. They parse their arguments a microsecond faster than a schema.
_BINDINGS = {
    **{(f"aten::{name}", ""): getattr(_Methods, name) for name in ("t", "view", "detach", "mm", "neg", "rsqrt")},
    ("aten::transpose", "int"): _Methods.transpose,
    **{(f"aten::{name}", "Tensor"): getattr(_Functions, name) for name in ("add", "mul")},
}


@dataclass(frozen=True)
class Parameter:
    """A tensor parameter in an operator's schema."""

    name: str
    position: int
    keyword_only: bool
    written: bool


@dataclass(frozen=True)
class Operand:
    """A tensor that was passed to an operator, with the device that it is on."""

    parameter: Parameter
    #: The tensor's position, if the argument is a list of tensors.
    item: int | None
    tensor: Tensor
    device: Device

    @property
    def name(self) -> str:
        return self.parameter.name

    @property
    def is_cpu_scalar(self) -> bool:
        return self.device is CPU and self.tensor.dim() == 0


class Operator:
    """One overload of an operator. The dispatch mode builds this at the first call, and keeps it."""

    def __init__(self, overload: Any) -> None:
        schema = overload._schema
        self.overload = overload
        self.call = _BINDINGS.get((schema.name, schema.overload_name), overload._op)
        self.namespace, self.name = schema.name.split("::")
        self.variant: str = schema.overload_name
        #: The name that findings and rules use, without the underscores of an in-place or private variant.
        self.family: str = self.name.strip("_")
        self.positions: dict[str, int] = {argument.name: place for place, argument in enumerate(schema.arguments)}
        self.tensors = [
            Parameter(
                argument.name, place, argument.kwarg_only, bool(argument.alias_info and argument.alias_info.is_write)
            )
            for place, argument in enumerate(schema.arguments)
            if "Tensor" in str(argument.type)
        ]
        self.tensor_positions = tuple(tensor.position for tensor in self.tensors if not tensor.keyword_only)
        self.tensor_keywords = tuple(tensor.name for tensor in self.tensors if tensor.keyword_only)
        self.takes_device = any(
            argument.name == "device" and "Device" in str(argument.type) for argument in schema.arguments
        )
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags or "generator" in self.positions
        self.is_random &= "philox_seed" not in self.positions  # backward only repeats the draws of its forward
        #: The dispatch key of the operator's composite kernel, which only calls other operators, if it has one.
        self.composite_key = next((key for key in _COMPOSITE_KEYS if self.has_kernel(key)), None)
        #: The key of a kernel that leaves the checks of devices to the operators that it calls. FSDP's are in Python.
        is_in_python = all(f"{self.namespace}/{self.name}/{key}" in torch.library._impls for key in ("CPU", "CUDA"))
        self.parts_key = _Key.CPU if is_in_python and self.namespace != "aten" else None
        # Only for torch's own: another library's composite kernel may stand in for one that it loads on a GPU.
        if self.namespace in ("aten", "fsdp") and self.composite_key is not None:
            self.parts_key = self.composite_key
        # `reshape` and `to` are declared as views but may copy. They get this far only in inference mode.
        aliases = all(result.alias_info for result in schema.returns) and self.composite_key != _IMPLICIT
        self.allocates = not aliases and any("Tensor" in str(result.type) for result in schema.returns)
        #: Whether it may grow the storage of a tensor that it writes to, as every `out=` variant may.
        self.resizes = self.family in ("resize", "resize_as") or any(
            tensor.written and tensor.keyword_only for tensor in self.tensors
        )
        #: Views and in-place operators on one tensor can neither break a rule nor make a storage.
        self.is_inert = not (self.allocates or self.resizes or self.is_random or self.takes_device) and (
            len(self.tensors) == 1 and "List" not in str(schema.arguments[self.tensors[0].position].type)
        )
        #: Whether a call whose tensors share one device needs nothing but its results labelled.
        self.is_plain = self.namespace == "aten" and not (self.resizes or self.is_random or self.takes_device)
        #: The dispatch key of the Python function that a `torch.library.custom_op` runs on a GPU. An operator with a
        #: kernel of its own for the CPU has None here, since that kernel needs no Triton and no compiled code.
        self.python_key = None
        if schema.name in custom_ops.OPDEFS and not self.has_kernel(_Key.CPU):
            self.python_key = _Key.CUDA if self.has_kernel(_Key.CUDA) else self.composite_key
            self.is_inert = False

    def has_kernel(self, key: Any) -> bool:
        name = self.overload.name()
        return bool(torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def argument(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    position = operator.positions.get(name)
    return args[position] if position is not None and position < len(args) else kwargs.get(name)


def with_argument(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], name: str, value: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    position = operator.positions[name]
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}
