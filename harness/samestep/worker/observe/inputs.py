"""Seeing what enters a step besides a loader's batches: what the loop moves to a GPU, draws there, or picks there."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import linecache
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from samestep.records.recording import Recording, Samples
from samestep.records.source import location, source_line
from samestep.virtual.core import patching, sites
from samestep.worker.hooks import around
from samestep.worker.observe import rows
from samestep.worker.observe.loaders import Loaders
from samestep.worker.observe.meter import meter
from samestep.worker.observe.passes import Passes
from samestep.worker.refusals import own_work
from samestep.worker.replay.tape import Key, Kind, TapeReader, TapeWriter, Unjoinable
from samestep.worker.shrink.stored import is_running

_DRAWS = "rand randn randint rand_like randn_like randint_like randperm multinomial bernoulli normal poisson"
_DRAWS_IN_PLACE = "bernoulli_ uniform_ normal_ exponential_ random_"
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(f"{_DRAWS} {_DRAWS_IN_PLACE}".split(), "draw"),
    **dict.fromkeys(("to", "cuda", "copy_", "type_as"), "move"),
    **dict.fromkeys(("__getitem__", "index_select", "narrow"), "pick"),
}
#: The files through which a call reaches the mode.
_ON_THE_WAY = (
    *(f"{sites.SAMESTEP}{name}" for name in ("virtual/", "worker/hooks.py", "worker/replay/plain.py")),
    *(f"{sites.SAMESTEP}{name}" for name in ("worker/observe/inspector.py", "recipes/support/sampling.py")),
    *(f"{torch.__path__[0]}/{name}" for name in ("overrides.py", "_tensor.py", "utils/_device.py")),
    __file__,
)
#: These libraries move weights about, and get their batches from loaders. A replay may do without them.
_WRAPPING = ("deepspeed/", "accelerate/", "peft/", "bitsandbytes/", "safetensors/")
#: The only files of torch and transformers that move a loop's own batches.
_MOVING_BATCHES = ("torch/distributed/utils.py", "/tokenization_utils_base.py", "/feature_extraction_utils.py")
_KEY_FRAMES = 5


class Inputs(TorchFunctionMode):  # type: ignore[misc]
    """Writes each input to a tape or, in a replay, puts the recorded one in its place."""

    def __init__(
        self,
        tape: Callable[[], TapeWriter | TapeReader],
        recording: Recording,
        passes: Passes,
        loaders: Loaders,
        moment: Callable[[], tuple[int, int]],
    ) -> None:
        """`moment` gives the step in progress, and the number of backward passes that it has had."""
        super().__init__()
        #: Told of each Python value that becomes a tensor, of each draw of a token or an action, and of what `generate`
        #: was given and has made.
        self.on_numbers: Callable[[Any], None] = lambda _: None
        self.on_draw: Callable[[], None] = lambda: None
        self.on_generated: Callable[[Any, Any, Any], None] = lambda *_: None
        self._tape = tape
        self._recording, self._passes, self._loaders, self._moment = recording, passes, loaders, moment
        #: The storages of the data that lay on a GPU before training, if the script picks rows from any.
        self._resident: weakref.WeakSet[Any] | None = None
        self._generations: collections.Counter[tuple[object, ...]] = collections.Counter()
        self._generation = 0
        self._sampling_step = 0
        self._first_draw: list[int] = []

    def install(self) -> None:
        _device_constructors()  # `with torch.device(...)` must go on knowing the functions that are wrapped here
        for name in ("tensor", "as_tensor"):
            around(torch, name, self._from_python)
            torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
        patching.after_import(
            "transformers.generation.utils", lambda m: around(m.GenerationMixin, "generate", self._generate)
        )
        self.__enter__()

    @property
    def are_synthetic(self) -> bool:
        return bool(self._first_draw) and self._recording.stream[: len(self._first_draw)] == self._first_draw

    def note_forward(self) -> None:
        if self._resident is not None and not self._passes.has_begun:
            tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
            self._resident.update(each.untyped_storage() for each in rows.tensors_in([*tensors]) if each.is_cuda)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        kind = _KINDS.get(name := getattr(function, "__name__", ""))
        if kind is None or (kind == "pick" and self._passes.in_module) or torch.compiler.is_compiling():
            return result
        source = args[name == "copy_"] if len(args) > (name == "copy_") else None
        return self._entering(kind, name, source, result)

    def _from_python(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not args or torch.is_tensor(args[0]) or torch.compiler.is_compiling():
            return result
        self.on_numbers(args[0])
        return self._entering("move", "tensor", None, result)

    def _generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Ranks end their completions at different lengths, so the draws of each call are counted apart."""
        if is_running():
            return original(*args, **kwargs)
        self._generations[call := (self._moment(), _stack(sys._getframe()))] += 1
        outer, self._generation = self._generation, self._generations[call]
        try:
            made = original(*args, **kwargs)
        finally:
            self._generation = outer
        prompts = args[1] if args[1:] else kwargs.get("input_ids", kwargs.get("inputs"))
        self.on_generated(prompts, kwargs.get("attention_mask"), getattr(made, "sequences", made))
        return made

    def _entering(self, kind: Kind, name: str, source: Any, result: Any) -> Any:
        passes = self._passes
        if is_running() or passes.is_inside("step") or passes.is_inside("backward") or self._loaders.is_fetching:
            return result
        if name == "multinomial" and passes.has_begun and self._recording.samples:
            self.on_draw()
        if passes.is_over:
            return result
        with torch._C.DisableTorchFunction():
            is_plain = type(result) is torch.Tensor and not torch._C._are_functorch_transforms_active()
            if not is_plain or not result.is_cuda or result.requires_grad or result.layout is not torch.strided:
                return result
            if kind == "move" and torch.is_tensor(source) and source.is_cuda:
                return result
            with own_work("record or replay an input", passing=Unjoinable):
                frame = _direct_caller()
                if not result.numel() or not self._is_input(kind, source, result, frame):
                    return result
                with meter.paused():
                    key = Key(kind, *self._moment(), self._generation, _stack(frame), torch.is_grad_enabled())
                    result = self._tape().exchange(key, name, result, is_in_module=passes.in_module)
                    self._note(key, name, source, result)
        return result

    def _is_input(self, kind: Kind, source: Any, result: Any, frame: FrameType) -> bool:
        passes, file = self._passes, location(frame.f_code.co_filename, 0)
        if frame.f_code.co_filename.startswith(sites.SAMESTEP) or isinstance(source, torch.nn.Parameter):
            return False
        handles_weights = file.startswith(("torch/", "transformers/", *_WRAPPING))
        if not passes.has_begun and not passes.in_module and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return False  # a module is being built
        if kind == "draw":
            return not file.startswith("torch/nn/init") and (passes.has_begun or not handles_weights)
        if result.numel() == 1 or self._follows_from_other_ranks(source):
            return False  # one process must work these out by itself
        if any(tensor.untyped_storage() in self._loaders.delivered for tensor in rows.tensors_in(source)):
            return False
        if kind == "pick":
            return file.startswith("/") and not self._loaders.feeds_the_loop and self._is_resident(source)
        return any(part in file for part in _MOVING_BATCHES) or not (passes.in_module or handles_weights)

    def _follows_from_other_ranks(self, source: Any) -> bool:
        """Advantages may, whereas a loop that makes its own batches takes the next one whatever was exchanged."""
        has_exchanged = self._passes.has_exchanged_objects if source is None else self._passes.has_exchanged
        return has_exchanged and bool(self._recording.samples or self._loaders.feeds_the_loop)

    def _is_resident(self, source: Any) -> bool:
        if type(source) is not torch.Tensor:
            return False
        if not self._passes.has_begun:
            self._resident = weakref.WeakSet() if self._resident is None else self._resident
            return True
        return self._resident is not None and source.untyped_storage() in self._resident

    def _note(self, key: Key, name: str, source: Any, result: Any) -> None:
        recording, site = self._recording, sites.caller()
        if name == "multinomial" and self._passes.has_begun:
            if self._sampling_step != key.step:
                self._sampling_step, prompts = key.step, rows.fingerprint(self._passes.latest_rows)
                recording.samples.append(Samples(prompts, 0, 0.0, sites.site_location(site), sites.site_source(site)))
                self.on_draw()
            samples, chances = recording.samples[-1], source.detach().double()
            samples.drawn = rows.fingerprint([samples.drawn, result])
            samples.surprise -= float((chances.gather(-1, result) / chances.sum(-1, keepdim=True)).log().sum())
        elif key.with_gradients and not self._passes.in_module:
            if key.step == 1 and not key.micro_batch:
                line = str(key.stack[0])
                recording.given[line] = rows.fingerprint([recording.given.get(line), result.flatten()[:100_000]])
            if not self._passes.has_run_forward:
                is_first = key.kind == "draw" and result.dim() and not recording.stream
                self._first_draw = rows.row_fingerprints(result) if is_first else self._first_draw
                recording.batch_location, recording.batch_source = sites.site_location(site), sites.site_source(site)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _direct_caller() -> FrameType:
    frames = _frames(sys._getframe())
    return next((frame for frame in frames if not frame.f_code.co_filename.startswith(_ON_THE_WAY)), sys._getframe())


def _stack(innermost: FrameType) -> tuple[int, ...]:
    """The innermost lines outside torch and the wrappers, by their text, which is alike in any copy and release."""
    lines = (_line_id(frame.f_code, frame.f_lineno) for frame in _frames(innermost))
    return tuple(itertools.islice(filter(None, lines), _KEY_FRAMES)) or (0,)


@functools.cache
def _line_id(code: CodeType, line: int) -> int | None:
    if sites.is_plumbing(code.co_filename) or location(code.co_filename, 0).startswith(_WRAPPING):
        return None
    text = source_line(code.co_filename, line) if linecache.getline(code.co_filename, line) else str(line)
    return zlib.crc32(f"{code.co_name} {text}".encode(errors="replace")) + 1
