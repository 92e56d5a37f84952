"""Knowing where in a step a process is, what its model is given, and with whom it exchanges activations."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from samestep.records.recording import Recording
from samestep.virtual.core.operators import SIXTEEN_BITS
from samestep.virtual.distributed import interception
from samestep.virtual.distributed.interception import CollectiveCall
from samestep.worker.observe import rows
from samestep.worker.refusals import own_work

_MOST_STREAMED_ROWS = 100_000
#: The code that gathers weights or statistics for data parallelism, as parts of its paths.
_DATA_PARALLEL = (
    "/fsdp/",
    "/nn/parallel/",
    "/deepspeed/runtime/zero/",
    "/deepspeed/runtime/engine",
    "batchnorm",
    "batch_norm",
)
_DTENSOR = ("/distributed/tensor/", "/distributed/_tensor/")
_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Passes:
    """Follows the outermost calls of modules, and the collectives between them."""

    def __init__(self, recording: Recording, on_forward: Callable[[], None]) -> None:
        """`on_forward` is called before any module, of any thread."""
        #: The compared steps have been taken, or a script has yet to say that its training begins.
        self.has_ended = self.is_waiting = False
        #: Whether a module with parameters has run at all, and since the last backward pass.
        self.has_begun = self.has_run_forward = False
        self.has_trained = False
        #: The outermost modules of the forward passes with gradients.
        self.trained_modules: weakref.WeakSet[Any] = weakref.WeakSet()
        #: Told of each outermost call of a module with parameters.
        self.on_pass: Callable[[Any], None] = lambda _: None
        #: Ranks have exchanged something since the first forward pass after the last backward pass.
        self.has_exchanged = self.has_exchanged_objects = False
        #: An optimizer has been handed its gradient and is at work, and whether it has reduced that itself.
        self.is_optimizing = False
        self.has_reduced_in_step = False
        #: The rows of the first forward pass with gradients since the last backward pass, and those of the latest.
        self.rows: list[int] | None = None
        self.latest_rows: list[int] = []
        #: Told of the first tensor that each forward pass with gradients is given.
        self.on_rows: Callable[[Any], None] = lambda _: None
        #: Returns the outermost module of the latest pass.
        self.latest_module: Callable[[], Any] = lambda: None
        self._recording, self._on_forward = recording, on_forward
        self._depths: collections.Counter[str] = collections.Counter()
        self._running: list[Any] = []
        self._awaits_input = False

    def install(self) -> None:
        torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward)
        torch.nn.modules.module.register_module_forward_hook(self._after_forward, always_call=True)
        interception.observers.append(self._note_collective)

    @property
    def is_over(self) -> bool:
        """Whether what happens now belongs to no compared step."""
        return self.has_ended or self.is_waiting

    @property
    def in_module(self) -> bool:
        return bool(self._running)

    def is_inside(self, what: str) -> bool:
        return self._depths[what] > 0

    def enter(self, what: str) -> None:
        self._depths[what] += 1

    def leave(self, what: str) -> None:
        self._depths[what] -= 1

    @contextlib.contextmanager
    def inside(self, what: str) -> Iterator[bool]:
        """Gives True to the outermost of several nested calls."""
        self.enter(what)
        try:
            yield self._depths[what] == 1
        finally:
            self.leave(what)

    @contextlib.contextmanager
    def outside(self, what: str) -> Iterator[None]:
        depth, self._depths[what] = self._depths[what], 0
        try:
            yield
        finally:
            self._depths[what] = depth

    def end_micro_batch(self) -> list[int]:
        """End the micro-batch, and return the fingerprints of its rows."""
        taken, self.rows = self.rows or [], None
        self.has_run_forward = self.has_exchanged = self.has_exchanged_objects = False
        return taken

    def _before_forward(self, module: Any, inputs: tuple[Any, ...]) -> None:
        if self.is_waiting or torch.utils.data.get_worker_info():
            return
        self._on_forward()
        if threading.current_thread() is not threading.main_thread() or self.is_inside("backward"):
            return
        # A module without parameters is a loss or a transform of the data.
        if not self._running and next(module.parameters(), None) is not None:
            self.has_begun = self.has_run_forward = self._awaits_input = True
            self.has_trained |= torch.is_grad_enabled()
            self.latest_module = weakref.ref(module)
            self.on_pass(module)
            if torch.is_grad_enabled():
                self.trained_modules.add(module)
        self._running.append(module)
        if inputs and type(first := inputs[0]) is torch.Tensor and not first.is_meta:
            self._recording.uses_16_bits |= first.dtype in SIXTEEN_BITS or torch.is_autocast_enabled()
            if self._awaits_input and first.dim() and any(True for _ in rows.tensors_in(first)):
                self._note_input(first)
        is_batch_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
        if module.training and (is_batch_norm or isinstance(module, torch.nn.DataParallel)):
            self._recording.mixes_rows |= not isinstance(module, torch.nn.SyncBatchNorm)

    def _after_forward(self, module: Any, *_: Any) -> None:
        if self._running and self._running[-1] is module:
            self._running.pop()

    @own_work("record an input")
    def _note_input(self, first: Any) -> None:
        self._awaits_input, self.latest_rows = False, rows.row_fingerprints(first)
        if torch.is_grad_enabled():
            self.on_rows(first)
        if self.rows is None and torch.is_grad_enabled():
            self.rows = self.latest_rows
            self._recording.stream += self.rows if len(self._recording.stream) < _MOST_STREAMED_ROWS else []

    @own_work("follow a collective")
    def _note_collective(self, call: CollectiveCall) -> None:
        if self.is_over or call.group.size() == 1 or "barrier" in call.name:
            return
        sent = [tensor.dtype for tensor in rows.tensors_in([*call.arguments.values()])]
        is_reduction = "reduce" in call.name or "alltoall" in call.name
        self._recording.uses_16_bits |= self.has_trained and is_reduction and any(kind in SIXTEEN_BITS for kind in sent)
        if self.is_inside("step"):
            self.has_reduced_in_step |= self.is_optimizing and is_reduction
            return
        files = list(_files_below_module())
        if any(part in file for file in files for part in _DATA_PARALLEL):
            return
        if self.has_run_forward and not self.is_inside("backward"):
            self.has_exchanged = True
            self.has_exchanged_objects |= torch.uint8 in sent  # torch sends objects as their pickled bytes
        is_dtensor = any(part in file for file in files for part in _DTENSOR)
        is_message = call.name in ("send", "recv") and any(kind.is_floating_point for kind in sent)
        is_activation = self.has_run_forward and torch.is_grad_enabled() and is_dtensor
        if is_message or is_activation or (self.in_module and self.rows is not None):
            members = dist.distributed_c10d._world.pg_group_ranks.get(call.group, ())
            self._recording.peers = sorted({*self._recording.peers, *members})
            self._recording.is_split_by_hand |= not is_dtensor


def _files_below_module() -> Iterator[str]:
    """The files of the running calls, up to the innermost module. Those above it only lead to the module."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _MODULE_CALL:
        yield frame.f_code.co_filename
        frame = frame.f_back
