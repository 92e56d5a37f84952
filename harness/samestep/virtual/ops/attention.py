"""The choice of a kernel for `scaled_dot_product_attention`, made as torch makes it for an A100.

DTensor, context parallelism and selective checkpointing recognise attention by the operators of CUDA's kernels.
C++ would choose the CPU's operator, so the choice is made here, just above autograd.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from samestep.virtual.core import labels
from samestep.virtual.core.labels import Tensor, TensorBase
from samestep.virtual.core.operators import SIXTEEN_BITS

_aten = torch.ops.aten
_ATTENTION = _aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_Backend = torch._C._SDPBackend
_FLASH, _EFFICIENT, _MATH = _Backend.FLASH_ATTENTION, _Backend.EFFICIENT_ATTENTION, _Backend.MATH
_pad = torch.constant_pad_nd
#: Releases say in their documentation whether the memory-efficient kernel takes grouped queries.
_EFFICIENT_TAKES_GROUPS = "only for Flash_attention" not in (torch._C._nn.scaled_dot_product_attention.__doc__ or "")

_libraries: list[Any] = []  # registrations end with their library
_math_allowed = [True]


def _fitting(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, grouped: bool
) -> list[Any]:
    """Return the fused kernels that can take these arguments."""
    if not all(part.dim() == 4 and part.stride(3) == 1 for part in (query, key, value)):
        return []
    (batch, heads, queries, width), (key_batch, key_heads, keys, key_width) = query.shape, key.shape
    if (batch, width) != (key_batch, key_width) or key.shape[:3] != value.shape[:3]:
        return []
    if heads != key_heads and not (grouped and heads % key_heads == 0):
        return []
    fitting = []
    is_half, value_width = query.dtype in SIXTEEN_BITS, value.size(3)
    if is_half and mask is None and width == value_width <= 256 and (not is_causal or queries == keys):
        fitting.append(_FLASH)
    alignment = 8 if is_half else 4
    if (
        (is_half or query.dtype is torch.float32)
        and width % alignment == value_width % alignment == 0
        and (heads == key_heads or _EFFICIENT_TAKES_GROUPS)
        and (mask is None or (mask.dim() in (2, 3, 4) and mask.stride(-1) == 1))
    ):
        fitting.append(_EFFICIENT)
    return fitting


def _choose(fitting: list[Any]) -> Any:
    """Return the first kernel that fits and is allowed. cuDNN's has no stand-in, so another may take its place."""
    allowed = {
        _FLASH: torch._C._get_flash_sdp_enabled(),
        _EFFICIENT: torch._C._get_mem_efficient_sdp_enabled(),
        _MATH: _math_allowed[0],
    }
    fitting = [*fitting, _MATH]
    if hasattr(torch._C, "_get_sdp_priority_order"):
        order = torch._C._get_sdp_priority_order()
        fitting.sort(key=lambda backend: order.index(int(backend)))
    return next((backend for backend in fitting if allowed[backend]), fitting[0])


def _is_ordinary_call_on_gpu(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Return false for the calls that torch's own code answers or refuses before it chooses a kernel."""
    return (
        labels.device_of(query).type == "cuda"
        and all(part.dtype is query.dtype and not part.is_nested and part.dim() > 1 for part in (query, key, value))
        and all(size != 0 for part in (query, key, value) for size in part.shape)
        and (mask is None or mask.dtype in (torch.bool, query.dtype))
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    with torch._C.DisableTorchFunction():  # subclasses and modes have had their turn
        parts, mask, options = (query, key, value), attn_mask, {"scale": scale, "enable_gqa": enable_gqa}
        if not _is_ordinary_call_on_gpu(*parts, mask):
            return _ATTENTION._op_dk(_COMPOSITE, *parts, mask, dropout_p, is_causal, **options)
        backend = _choose(_fitting(query, key, value, mask, is_causal, enable_gqa))
        if backend == _FLASH:
            width = query.size(3)
            padded = [_pad(part, (0, -width % 8)) for part in parts] if width % 8 else parts
            scale = width**-0.5 if scale is None and width % 8 else scale
            output = _aten._scaled_dot_product_flash_attention.default(*padded, dropout_p, is_causal, scale=scale)[0]
            return output[..., :width] if width % 8 else output
        if mask is not None and mask.dtype is torch.bool:
            mask = TensorBase.new_zeros(mask, (), dtype=query.dtype).where(mask, -torch.inf)
        if backend == _MATH:
            return _aten._scaled_dot_product_attention_math.default(*parts, mask, dropout_p, is_causal, **options)[0]
        bias = None if mask is None else mask.expand(*query.shape[:3], key.size(2))
        # Backward needs the log-sum-exp, also when only the mask has a gradient.
        wants_sums = torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in (*parts, mask))
        efficient = _aten._scaled_dot_product_efficient_attention.default
        return efficient(*parts, bias, wants_sums, dropout_p, is_causal, scale=scale)[0]


def install() -> None:
    _libraries.append(torch.library.Library("aten", "IMPL"))
    _libraries[0].impl("scaled_dot_product_attention", _attention, "AutogradCPU")
    # Inference mode skips autograd, so a subclass or a tracer gets the whole operator and asks for its parts.
    _ATTENTION.py_impl(_COMPOSITE)(_attention)
    # C++ always keeps its math kernel, or a program that allows only CUDA's kernels would leave the CPU with none.
    torch._C._set_sdp_use_math = functools.partial(_math_allowed.__setitem__, 0)
    torch._C._get_math_sdp_enabled = lambda: _math_allowed[0]
    torch._C._is_flash_attention_available = lambda: True
