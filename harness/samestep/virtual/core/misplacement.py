"""Recognising the errors of misplaced tensors, and naming their operation.

Both go by CUDA's message and by the call stack alone, which are all that a real GPU gives. Virtual devices raise the
same messages and name their findings here too, so a finding has the same signature on both kinds of device.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections.abc import Sequence

from samestep.virtual.core import sites
from samestep.virtual.core.instructions import action_at
from samestep.virtual.core.sites import Site

#: The messages that belong to one operation, by the name of that operation.
_OWN_MESSAGES = {
    "numpy": r"can't convert cuda\S* device type tensor to numpy",
    "device ordinal": r"invalid device ordinal",
    "fork": r"Cannot re-initialize CUDA in forked subprocess",
    "grad": r"attempting to assign a gradient (with device type|located on device)",
    "backward": r"invalid gradient at index \d+ - expected device",
    "foreach": r"Tensors of the same index must be on the same device",
    "pin_memory": r"only dense CPU tensors can be pinned",
    "record_stream": r"Could not run 'aten::record_stream' with arguments from the 'CPU' backend",
    "set": r"Attempted to set the storage of a tensor on device",
    "set_rng_state": r"RNG state must be a torch\.ByteTensor",
    "broadcast_coalesced": r"All tensors must be on devices\[0\]",
    "Triton kernel": r"Pointer argument .*cannot be accessed from Triton",
}
#: The messages that many operations share.
_SHARED_MESSAGES = (
    # torch's operators
    r"on (the )?same device|(have|to have the) same device|expected device \S+ but got|device type for generator",
    r"too many CPU scalars|CPU Scalar support for|scalar tensor expected to be on|Expected scalars to be on CPU",
    r"only implemented on CPU tensors|to be on cpu, but it's on|1D CPU int64 tensor, but got 1D cuda",
    r"Input type \(torch\.cuda\.\w+\) and \w+ type \((torch\.|CPU)\w+\)",
    r"Input type \((torch\.|CPU)\w+\) and \w+ type \((torch\.cuda\.|CUDA)\w+\)",
    # NCCL's process group
    r"No backend type associated with device type|Tensors must be (CUDA and dense|contiguous)",
    r"Tensors for P2P must be|ProcessGroupNCCL does not support|not supported for NCCL process group",
    # the guards of DDP, accelerate and flash attention
    r"same type of devices|must be on the original device|\w must be on CUDA",
)
#: The collectives that torch has renamed, with the names that a signature keeps for them.
_RENAMED = {"all_gather_single": "all_gather_into_tensor", "reduce_scatter_single": "reduce_scatter_tensor"}
_METHOD = re.compile(r"in method wrapper_(\w+)")


def is_misplacement(error: BaseException) -> bool:
    return bool(re.search("|".join([*_OWN_MESSAGES.values(), *_SHARED_MESSAGES]), str(error), re.IGNORECASE))


def operation_of(error: BaseException, stack: Sequence[Site]) -> str | None:
    """Name the operation that raised `error` under `stack`, whose outermost site comes first.

    Returns None for another kind of error, and for one that a library raises by itself.
    """
    text = str(error)
    if own := next((name for name, words in _OWN_MESSAGES.items() if re.search(words, text, re.IGNORECASE)), None):
        return own
    if not is_misplacement(error) or not stack:
        return None
    blamed, *inner = stack[sites.blamed_position(stack) :]
    if collectives := [code.co_name for code, _ in inner if code.co_filename.endswith("/distributed_c10d.py")]:
        return _RENAMED.get(collectives[0], collectives[0])
    path = [blamed, *itertools.takewhile(lambda site: not sites.is_virtual(site), inner)]
    actions = [action_at(site) for site in reversed(path)]
    if actions[0] is None:
        return None
    called = next((action for action in actions if action and _is_operator(action)), None)
    if called is None or _is_composite(called):
        called = _operator_in(text) or called or actions[0]
    return called.strip("_").removesuffix("_coalesced")  # DDP broadcasts its buffers in buckets


def _operator_in(message: str) -> str | None:
    """The operator in a method's name such as `wrapper_CUDA_clamp_Tensor`, where its overload stands beside it."""
    words = method[1].split("_") if (method := _METHOD.search(message)) else []
    runs = ("_".join(words[start:end]) for start, end in itertools.combinations(range(len(words) + 1), 2))
    return max(filter(_is_operator, runs), key=len, default=None)


def _is_operator(name: str) -> bool:
    return hasattr(getattr(sys.modules["torch"].ops.aten, name, None), "overloads")


def _is_composite(name: str) -> bool:
    """Whether the operator only calls others, one of which has then checked the devices."""
    has_kernel = sys.modules["torch"]._C._dispatch_has_kernel_for_dispatch_key
    with contextlib.suppress(RuntimeError):  # all its overloads have names
        return bool(has_kernel(f"aten::{name}", "CompositeImplicitAutograd"))
    return False
