"""Measuring the GPU memory and the collectives of this process, through torch's own hooks, whatever trains in it."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from samestep import virtual
from samestep.records.usage import OPTIMIZER_STATE, PARAMETERS, Level, Phase, RankUsage, StepUsage
from samestep.virtual.core import labels, ledger, sites
from samestep.virtual.core.operators import tensors_in
from samestep.virtual.distributed import interception
from samestep.worker import config_defaults
from samestep.worker.hooks import around
from samestep.worker.observe.footprint import PAUSE, RESUME, Footprint, History, shares_of


class Meter:
    """Fills in a rank's usage, from `start` on and at each `end_step`. A process has one meter.

    On virtual devices, the ledger keeps a history of every allocation, into which the meter writes where each phase
    begins. The history is read when a step ends, because only then is it known what each tensor was for.
    """

    def __init__(self) -> None:
        self._usage = RankUsage()
        self._is_measuring = False
        self._footprint = Footprint(with_lines=False)
        self._history: list[ledger.Booking | str] = []
        self._loading: History | None = None
        self._sent: list[tuple[str, sites.Site | None, int]] = []
        self._pauses = 0
        self._in_backward = False
        self._forward_hook: Any = None

    def start(self, usage: RankUsage, *, is_measuring: bool, is_hollow: bool = False) -> None:
        """Call before any model is loaded. A run that `is_measuring` also records the line behind each byte."""
        self._usage, self._is_measuring = usage, is_measuring
        self._footprint = Footprint(with_lines=is_measuring or is_hollow)
        interception.observers.append(self._note_collective)
        if not virtual.is_installed():
            return
        ledger.Booking.history = self._history
        self._await_forward()
        register_optimizer_step_pre_hook(lambda *_: self._enter("optimizer"))
        register_optimizer_step_post_hook(self._note_optimizer)
        around(torch.autograd, "backward", self._backward)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out what samestep itself allocates and sends, such as the weights that it gathers to record them."""
        self._pauses += 1
        self._history.append(PAUSE)
        try:
            yield
        finally:
            self._history.append(RESUME)
            self._pauses -= 1

    def end_step(self) -> None:
        """Call after each optimizer step, while the meter is not paused."""
        usage, sent, self._sent = self._usage, self._sent, []
        if self._is_measuring:
            gc.collect()
        if not usage.steps:
            self._look_around()
        if virtual.is_installed():
            if not usage.steps:
                usage.loading = self._footprint.read(self._loading or ())[0]
            peak, kept, usage.timeline = self._footprint.read(self._take_history())
            usage.uncounted_files = sorted(self._footprint.uncounted_files)
            self._history.append("forward")
        else:
            gpus = range(torch.cuda.device_count())
            peak = Level(sum(map(torch.cuda.max_memory_allocated, gpus)))
            kept = Level(sum(map(torch.cuda.memory_allocated, gpus)))
        step = StepUsage(
            peak, kept, sum(size for _, _, size in sent), len(sent), activations=self._footprint.activations
        )
        usage.steps.append(replace(step, senders=shares_of(sent)) if self._is_measuring else step)

    def end_run(self) -> None:
        """Count what has followed the last step, such as a final save."""
        peak = self._footprint.read(self._take_history())[0]
        self._usage.ending = max(self._usage.ending, peak, key=lambda level: level.bytes)

    def _take_history(self) -> History:
        taken = self._history[:]
        del self._history[: len(taken)]  # another thread may have added to it meanwhile
        return taken

    def _enter(self, phase: Phase) -> None:
        if self._pauses:
            return
        if self._loading is None:
            self._loading, self._sent = self._take_history(), []
            if self._is_measuring:
                # When the collector runs depends on all that the process has done, so it runs only between steps.
                self._history.append(PAUSE)
                gc.collect()
                gc.disable()
                self._history.append(RESUME)
        self._history.append(phase)

    def _await_forward(self) -> None:
        """The hook takes itself away again, since any global hook slows down the call of every module."""
        if self._forward_hook is None:
            self._forward_hook = torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward)

    def _before_forward(self, module: Any, inputs: Any) -> None:
        # A module without parameters may be a transform of the data.
        if not (self._pauses or self._in_backward) and next(module.parameters(), None) is not None:
            hook, self._forward_hook = self._forward_hook, None
            if hook is not None:
                hook.remove()
                self._enter("forward")

    def _backward(self, backward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward:  # a reentrant checkpoint
            return backward(*args, **kwargs)
        self._enter("backward")
        self._in_backward = True
        try:
            return backward(*args, **kwargs)
        finally:
            self._in_backward = False
            self._await_forward()

    def _note_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        stepped = (tensor for group in optimizer.param_groups for tensor in group["params"])
        master_copies = [tensor for tensor in stepped if not isinstance(tensor, torch.nn.Parameter)]
        states = [list(state.values()) for state in optimizer.state.values() if isinstance(state, dict)]
        for tensor in tensors_in([master_copies, states]):
            _name(tensor, OPTIMIZER_STATE)

    def _note_collective(self, call: interception.CollectiveCall) -> None:
        """A collective counts with its whole buffer: the result of a gather, and the input of a scatter."""
        if not self._pauses:
            buffers = map(tensors_in, call.arguments.values())
            size = max(sum(tensor.numel() * tensor.element_size() for tensor in buffer) for buffer in buffers)
            site = sites.caller() if self._is_measuring else None
            self._sent.append((call.public_name, site, 0 if "barrier" in call.name else size))

    def _look_around(self) -> None:
        """Find the parameters and the configs among the process's objects, which needs no help from the script."""
        objects = gc.get_objects()
        classes = set(map(type, objects))
        self._usage.config_classes = config_defaults.config_classes(classes)
        tensor_classes = {kind for kind in classes if issubclass(kind, torch.Tensor)}
        for tensor in [each for each in objects if type(each) in tensor_classes]:
            if isinstance(tensor, torch.nn.Parameter):
                _name(tensor, PARAMETERS)
                _name(getattr(tensor, "ds_tensor", None), PARAMETERS)  # ZeRO-3 keeps a rank's piece beside it


def _name(tensor: Any, kind: str) -> None:
    block = None if tensor is None else getattr(labels.holder(tensor), "virtual_memory", None)
    # In fp32, what an optimizer steps may be the parameters' own memory.
    if block is not None and block.booking is not None and block.booking.kind != PARAMETERS:
        block.booking.kind = kind


meter = Meter()
