"""Which virtual devices exist, which is current, and how they are spelled on the way through C++."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samestep.records.layout import MAX_GPUS
from samestep.virtual.core import labels, patching, sites, violations
from samestep.virtual.core.known_devices import CARRIED, CPU, CUDA, META, Device
from samestep.virtual.core.operators import tensors_in

_device = torch.device
_MODES = torch._C.DispatchKey.Python

_CARRIERS: dict[Device, Device] = {device: _device("cpu", index) for index, device in enumerate(CARRIED)}


class _Thread(threading.local):
    index = 0


class _Process:
    attached = 0
    hidden = False
    #: The device count, which CUDA fixes from CUDA_VISIBLE_DEVICES at first use. It is None until then.
    fixed_count: int | None = None
    bad_fork = False


thread = _Thread()
_process = _Process()
#: The threads that started before `install`, each with the function to call before it first uses a device.
unwatched_threads: dict[int | None, Callable[[], None]] = {}


def reset(attached: int) -> None:
    if type(attached) is not int or not 0 <= attached <= MAX_GPUS:
        raise ValueError(f"the number of virtual GPUs must be between 0 and {MAX_GPUS}, not {attached!r}")
    _process.attached, _process.fixed_count, _process.bad_fork = attached, None, False
    thread.index = 0


def count() -> int:
    if _process.hidden:
        return 0
    return _visible_count() if _process.fixed_count is None else _process.fixed_count


def _visible_count() -> int:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return _process.attached
    seen: set[int] = set()
    for entry in listed.split(","):
        # The driver drops everything from the first entry that names no device, and refuses a list with repeats.
        if not entry.strip().isdecimal() or int(entry) >= _process.attached:
            break
        if int(entry) in seen:
            return 0
        seen.add(int(entry))
    return len(seen)


def name_on_machine(index: int) -> str:
    """Return a GPU of this process as CUDA_VISIBLE_DEVICES names it. This holds for real ones too."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return "".join(visible[index : index + 1]).strip() or str(index)


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    before, _process.hidden = _process.hidden, True
    try:
        yield
    finally:
        _process.hidden = before


def initialize() -> None:
    if _process.bad_fork:
        message = (
            "Cannot re-initialize CUDA in forked subprocess. "
            "To use CUDA with multiprocessing, you must use the 'spawn' start method"
        )
        violations.report(RuntimeError(message), "fork", "CUDA was used in a process forked after its parent used it")
    if _process.fixed_count is None:
        if count() == 0:
            raise RuntimeError("No CUDA GPUs are available")
        _process.fixed_count = count()


def is_initialized() -> bool:
    return _process.fixed_count is not None and not _process.bad_fork


def is_in_bad_fork() -> bool:
    return _process.bad_fork


def _after_fork() -> None:
    _process.bad_fork = _process.fixed_count is not None


def cuda(index: int | None = None) -> Device:
    """Return the GPU with this index, or the current GPU, and initialize CUDA as a first use does."""
    if unwatched_threads:
        unwatched_threads.pop(threading.get_ident(), lambda: None)()
    if _process.fixed_count is None or _process.bad_fork:
        initialize()
    if index is None:
        return CUDA[current()]
    require_index(index)
    return CUDA[index % MAX_GPUS]


def require_index(index: int) -> None:
    if not 0 <= index < count():
        error = getattr(torch, "AcceleratorError", RuntimeError)("CUDA error: invalid device ordinal")
        violations.report(error, "device ordinal", f"cuda:{index} was asked for, but the device count is {count()}")


def parse(*args: Any, **kwargs: Any) -> Device:
    """Build a `torch.device` without asking C++ which accelerator a bare index means."""
    if len(args) == 1 and not kwargs and hasattr(args[0], "__index__") and not isinstance(args[0], bool):
        return _device("cuda", int(args[0]))
    return _device(*args, **kwargs)


def resolve(spelling: Any) -> Device:
    """Return the object in `known_devices` for anything that torch accepts as a device."""
    device = spelling if type(spelling) is _device else parse(spelling)
    kind = device.type
    if kind == "cuda":
        return cuda(device.index)
    return CPU if kind == "cpu" else META if kind == "meta" else device


def index_of(spelling: Any = None) -> int:
    """The index that `torch.cuda`'s functions take `spelling` to mean."""
    index = spelling.idx if isinstance(spelling, torch.cuda.device) else spelling
    if index is not None and not isinstance(index, int):
        device = parse(index)
        if device.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        index = device.index
    return current() if index is None else int(index)


def current() -> int:
    """Return the index of the current GPU. On CUDA, backward runs each node in a thread that belongs to its GPU."""
    node = torch._C._current_autograd_node()
    if node is None:
        return thread.index
    key = ("virtual_device", torch._C._current_graph_task_id())
    if key not in node.metadata:
        # A hook or a custom backward is handed the node's gradients, and a checkpoint's recomputation its inputs.
        first = next(tensors_in(sites.arguments_from_autograd()), None)
        index = None if first is None else labels.device_of(first).index
        node.metadata[key] = thread.index if index is None else index
    return int(node.metadata[key])


def select(index: int) -> None:
    if index < 0:
        return
    index, node = cuda(index).index, torch._C._current_autograd_node()
    if node is None:
        thread.index = index
    else:
        node.metadata["virtual_device", torch._C._current_graph_task_id()] = index


def exchange(index: int) -> int:
    before = current()
    select(index)
    return before if index >= 0 else -1


def carrier(device: Device) -> Device:
    """Return the CPU device that stands for `device` in a call to C++."""
    return _CARRIERS.get(device, device)


def for_dispatch(device: Device) -> Device:
    """Return the spelling of `device` for an operator. Other modes see the call first, and must see a GPU as such."""
    watched = torch._C._len_torch_dispatch_stack() > 1 and not torch._C._dispatch_tls_is_dispatch_key_excluded(_MODES)
    return device if watched and device is not CPU else carrier(device)


def carried(device: Device) -> Device | None:
    """The device that an operation's `device` argument asks for, or None if it only echoes an input's."""
    if device.type != "cpu":
        return resolve(device)
    return None if device.index is None else CARRIED[device.index]


def install() -> None:
    torch.device = patching.stand_in(_device, parse)
    os.register_at_fork(after_in_child=_after_fork)
