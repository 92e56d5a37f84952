"""How the installed torch declares an operator's CUDA kernel, read from the table that it generates code from."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import torch

_TABLE = Path(torch.__file__).parent.parent / "torchgen/packaged/ATen/native/native_functions.yaml"
_CUDA_KERNEL = re.compile(r"^    (?:\w+, )*CUDA[,:]|^  ufunc_inner_loop:", re.MULTILINE)
_STRUCTURED = re.compile(r"^  structured(?:: True|_delegate:)", re.MULTILINE)


@dataclass(frozen=True)
class Declaration:
    """What torch's table of operators says about the CUDA kernel of one operator."""

    has_cuda_kernel: bool
    #: Whether the kernel's generated wrapper insists on one device, with no exception for CPU scalars.
    wrapper_checks: bool
    #: The name of the wrapper, as CUDA's error message gives it.
    wrapper: str


@functools.cache
def _table() -> str:
    try:
        return _TABLE.read_text(encoding="utf-8")
    except OSError as error:
        raise RuntimeError(f"virtual devices take CUDA's rules from {_TABLE}, which this torch lacks") from error


@functools.cache
def declaration(name: str, variant: str) -> Declaration:
    _, _, rest = _table().partition(f"\n- func: {name}{'.' if variant else ''}{variant}(")
    entry = rest[: rest.find("\n- func:")]
    structured = bool(_STRUCTURED.search(entry))
    has_cuda_kernel = bool(_CUDA_KERNEL.search(entry)) or structured
    wrapper = "_".join(filter(None, [name, variant])) if structured else f"{variant}_{name}"
    return Declaration(
        has_cuda_kernel, has_cuda_kernel and "device_check: NoCheck" not in entry, f"wrapper_CUDA_{wrapper}"
    )
