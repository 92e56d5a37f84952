"""Where Triton's interpreter computes otherwise than a GPU: bfloat16, float arguments, and the functions of libdevice.

NumPy has no bfloat16, so the interpreter keeps its bits in integers and then adds and multiplies those integers.
Here such a value is a float32 that is rounded after every operation, and it is 16 bits only in memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "rint")},
    "rsqrt": lambda values: 1 / np.sqrt(values),
    "erf": np.vectorize(math.erf),
    "pow": np.power,
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "fast_log2f": np.log2,
    "fast_dividef": np.divide,
}


def _to_bits(values: Any) -> Any:
    """Round to the nearest bfloat16, and to the even one in a tie."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def _from_bits(bits: Any) -> Any:
    return (np.asarray(bits).view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


def _is_bfloat16(dtype: Any) -> bool:
    return getattr(getattr(dtype, "scalar", None), "name", None) == "bf16"


def _hold_bfloat16_as_floats(interpreter: Any) -> None:
    handle, numpy_dtype, convert, tl = (
        interpreter.TensorHandle,
        interpreter._get_np_dtype,
        interpreter._convert_float,
        interpreter.tl,
    )
    construct = handle.__init__

    def construct_rounded(self: Any, data: Any, dtype: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, _from_bits(_to_bits(data)) if _is_bfloat16(dtype) else data, dtype, *args, **kwargs)

    def convert_floats(values: Any, source: Any, target: Any, *args: Any) -> Any:
        source, target = (tl.float32 if _is_bfloat16(dtype) else dtype for dtype in (source, target))
        if min(source.primitive_bitwidth, target.primitive_bitwidth) < 16:
            return convert(values, source, target, *args)
        return values.astype(numpy_dtype(target))

    handle.__init__ = construct_rounded
    interpreter._get_np_dtype = lambda dtype: np.dtype(np.float32) if _is_bfloat16(dtype) else numpy_dtype(dtype)
    interpreter._convert_float = convert_floats
    if fits := getattr(interpreter, "_validate_np_data_size", None):
        interpreter._validate_np_data_size = lambda values, dtype: _is_bfloat16(dtype) or fits(values, dtype)


def _keep_bfloat16_as_bits_in_memory(interpreter: Any) -> None:
    builder, handle, tl = interpreter.InterpreterBuilder, interpreter.TensorHandle, interpreter.tl
    load, store, bitcast, update = (
        getattr(builder, f"create_{name}") for name in ("masked_load", "masked_store", "bitcast", "atomic_rmw")
    )

    def bits(value: Any) -> Any:
        return handle(_to_bits(value.data), tl.uint16) if value is not None and _is_bfloat16(value.dtype) else value

    def load_floats(self: Any, pointers: Any, mask: Any, other: Any, *args: Any) -> Any:
        if not _is_bfloat16(pointers.get_element_ty()):
            return load(self, pointers, mask, other, *args)
        loaded = load(self, handle(pointers.data, tl.pointer_type(tl.uint16)), mask, bits(other), *args)
        return handle(_from_bits(loaded.data), tl.bfloat16)

    def reinterpret(self: Any, value: Any, dtype: Any) -> Any:
        if _is_bfloat16(dtype):
            return handle(_from_bits(bits(value).data), tl.bfloat16)
        return bitcast(self, bits(value), dtype)

    def update_floats(self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        if not _is_bfloat16(value.dtype):
            return update(self, operation, pointers, value, mask, *args)
        if operation != interpreter._ir.ATOMIC_OP.FADD:
            raise NotImplementedError(f"{operation} of bfloat16")
        before = np.zeros_like(value.data)
        for lane in map(tuple, np.argwhere(mask.data)):  # one at a time, since lanes may share an address
            cell = np.ctypeslib.as_array(
                (np.ctypeslib.as_ctypes_type(np.uint16) * 1).from_address(int(pointers.data[lane]))
            )
            before[lane] = _from_bits(cell)[0]
            cell[:] = _to_bits([before[lane] + value.data[lane]])
        return handle(before, tl.bfloat16)

    builder.create_masked_load, builder.create_bitcast, builder.create_atomic_rmw = (
        load_floats,
        reinterpret,
        update_floats,
    )
    builder.create_masked_store = lambda self, pointers, value, *args: store(self, pointers, bits(value), *args)
    builder.create_fabs = lambda self, value: self.unary_op(value, np.abs)


def _pass_floats_as_float32(interpreter: Any) -> None:
    convert, tl = interpreter._implicit_cvt, interpreter.tl

    def convert_argument(value: Any) -> Any:
        if isinstance(value, float):
            return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
        return convert(value)

    interpreter._implicit_cvt = convert_argument


def correct(interpreter: ModuleType) -> None:
    _hold_bfloat16_as_floats(interpreter)
    _keep_bfloat16_as_bits_in_memory(interpreter)
    _pass_floats_as_float32(interpreter)


def _elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    arrays = [each.handle.data if hasattr(each, "handle") else getattr(each, "value", each) for each in operands]
    tensors = [each for each in operands if hasattr(each, "handle")]
    if not tensors:
        return float(function(*arrays))
    widest = max(tensors, key=lambda tensor: tensor.handle.data.size)
    values = np.asarray(function(*arrays), widest.handle.data.dtype)
    return type(widest)(type(widest.handle)(values, widest.handle.dtype), widest.type)


def _missing(name: str, *operands: Any) -> Any:
    raise NotImplementedError(f"libdevice.{name}")


def fill_libdevice(libdevice: ModuleType) -> None:
    """The compiler supplies the bodies of these functions, and in the interpreter they would return None."""
    for name, member in list(vars(libdevice).items()):
        if name in _LIBDEVICE:
            setattr(libdevice, name, functools.partial(_elementwise, _LIBDEVICE[name]))
        elif callable(member) and getattr(member, "__module__", None) == libdevice.__name__:
            setattr(libdevice, name, functools.partial(_missing, name))
