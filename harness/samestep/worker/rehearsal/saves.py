"""Looking at the tensors that a run saves, beside the weights that the saving rank holds."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy
import torch

from samestep.records.timeline import Digests, Save, SavedTensor, is_same_name, name_words
from samestep.virtual.core import hollow, sites
from samestep.virtual.core.patching import after_import
from samestep.worker.compat.loading_api import FABRIC_PACKAGES
from samestep.worker.hooks import around
from samestep.worker.observe.models import Models, reading_weights
from samestep.worker.observe.parts import Part, Weight, signs, whole_part
from samestep.worker.rehearsal.board import Board
from samestep.worker.rehearsal.files import Files

_DIGEST = 32
#: A subclass, such as a quantized weight, may hold its values in a form of its own.
_PLAIN = (torch.Tensor, torch.nn.Parameter)
#: After the saves of this many steps, those of one step in a second are looked at.
_MOST_STEPS = 6


class Saves:
    def __init__(self, board: Board, files: Files, models: Models) -> None:
        #: This rank's trained weights as the last step left them.
        self.latest: Digests = {}
        self.on_save: Callable[[], None] = lambda: None
        self._board, self._files, self._models = board, files, models
        self._steps: dict[int, float] = {}
        self._pending: list[Any] = []
        self._is_saving = False

    def install(self) -> None:
        around(torch, "save", functools.partial(self._save, ("obj", "f")))
        around(torch, "load", self._load)
        after_import("safetensors.torch", self._install_safetensors)
        after_import("torch.distributed.checkpoint.state_dict_saver", self._install_checkpoints)
        for package in FABRIC_PACKAGES:
            after_import(f"{package}.utilities.cloud_io", lambda m: around(m, "_atomic_save", self._save_by_buffer))

    def digests(self) -> Digests:
        if hollow.is_on:
            return {}
        with reading_weights():
            weights = self._models.weights()
            return {w.parts[0].key: digest(w.parts[0]) for w in weights if w.parts and w.is_trained}

    def frozen_digests(self) -> Digests:
        if hollow.is_on:
            return {}
        with reading_weights():
            parts = (w.parts[0] for w in self._models.weights() if w.parts and not (w.is_trained or w.is_buffer))
            plain = (part for part in parts if type(part.tensor) in _PLAIN and part.tensor.is_floating_point())
            return {part.key: digest(part) for part in plain if not part.tensor.is_meta}

    def finish_writing(self) -> None:
        while self._pending:
            written = self._pending.pop()
            getattr(written, "upload_completion", written).result()

    def _install_safetensors(self, module: ModuleType) -> None:
        around(module, "save_file", functools.partial(self._save, ("tensors", "filename")))
        around(module, "load_file", self._load)

    def _install_checkpoints(self, module: ModuleType) -> None:
        def save(original: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
            writer = args[0] if args else kwargs.get("storage_writer")
            path = kwargs.get("checkpoint_id") or getattr(writer, "path", None)
            result = self._saving(state_dict, path, lambda: original(state_dict, *args, **kwargs), is_collective=True)
            self._pending += [result] if original.__name__ == "async_save" else []
            return result

        for name in ("save", "async_save", "save_state_dict"):
            around(module, name, save, if_present=name != "save")

    def _save_by_buffer(self, original: Callable[..., Any], checkpoint: Any, filepath: Any) -> Any:
        """Lightning saves into memory, and then writes the bytes."""
        return self._saving(checkpoint, filepath, lambda: original(checkpoint, filepath))

    def _load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._files.note_reading(args[0] if args else kwargs.get("f", kwargs.get("filename")))
        return original(*args, **kwargs)

    def _save(self, names: tuple[str, str], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        target = given.get(names[1])
        path = getattr(target, "name", None) if hasattr(target, "write") else target
        return self._saving(given.get(names[0]), path, lambda: original(*args, **kwargs))

    def _saving(self, state: Any, path: Any, write: Callable[[], Any], *, is_collective: bool = False) -> Any:
        """All ranks save a distributed checkpoint together, and it puts their shards together by itself."""
        is_before_training = not self._board.step and self._board.is_first_stage
        if self._is_saving or is_before_training or not (real := self._files.real(path, "saves")):
            return write()
        has_tensors = is_collective or any(torch.is_tensor(leaf) for _, leaf in _leaves(state))
        if has_tensors:
            self.on_save()
        self._files.note("saves" if has_tensors else "writes", path, is_ordered=is_collective)
        with self._files.unseen():
            is_due = len(self._steps) < _MOST_STEPS or time.monotonic() > max(self._steps.values()) + 1
            if is_due or self._board.step in self._steps:
                self._steps[self._board.step] = time.monotonic()
                self._board.write("save", site=sites.call_chain()[-1], save=self._described(state, real, is_collective))
            self._board.propose(f"saved-{self._board.step}", True)
            self._is_saving = True
            try:
                return write()
            finally:
                self._is_saving = False

    def _described(self, state: Any, path: str, is_collective: bool) -> Save:
        leaves = list(_leaves(state))
        if hollow.is_on:
            return Save(path, len(leaves), [])
        if not self._board.step:
            return _converted(leaves, path)
        follows_step = self.digests() == self.latest
        with reading_weights():
            by_ending = collections.defaultdict(list)
            for weight in (weight for weight in self._models.weights() if weight.parts and not weight.is_buffer):
                by_ending[name_words(weight.parts[0].name.partition(":")[2])[-1]].append(weight)
            tensors = [(key, value) for key, value in leaves if torch.is_tensor(value)]
            if not is_collective:  # a DTensor is pickled as this rank's shard
                tensors = [(key, value.to_local() if hasattr(value, "to_local") else value) for key, value in tensors]
            plain = (each for each in tensors if type(each[1]) in _PLAIN)
            found = (_held_against(key, value, by_ending[name_words(key)[-1]]) for key, value in plain)
            has_optimizer = any("param_groups" in key for key, _ in leaves) and not is_collective
            shapes = {key: [*value.shape] for key, value in tensors if value.is_floating_point()}
            return Save(path, len(leaves), [each for each in found if each], has_optimizer, follows_step, shapes)


def _converted(leaves: list[tuple[str, Any]], path: str) -> Save:
    """A process that follows the training has no weights of its own, so the controller matches the names."""
    with reading_weights():
        tensors = [
            SavedTensor(key, "", [*value.shape], value.numel(), _rounding(value), False, digest(whole_part(key, value)))
            for key, value in leaves
            if type(value) is torch.Tensor and value.is_floating_point() and value.layout is torch.strided
        ]
    return Save(path, len(leaves), tensors)


def _rounding(tensor: Any) -> float:
    return float(torch.finfo(tensor.dtype).eps)


def digest(part: Part) -> list[float]:
    sketch = part.sketch().astype("float64")
    rows = numpy.pad(sketch, (0, -len(sketch) % _DIGEST)).reshape(-1, _DIGEST)
    return list((rows * signs(len(rows), _DIGEST)).sum(0).tolist())


def _leaves(state: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(state, torch.nn.Module):
        state = dict(state.named_parameters())  # a state dict might start collectives
    if not isinstance(state, Mapping):
        yield key, state
        return
    for name, value in state.items():
        # A dictionary of weights has names of its own, under whichever key it lies.
        yield from _leaves(value, str(name) if torch.is_tensor(value) else f"{key}/{name}")


def _held_against(key: str, tensor: Any, weights: list[Weight]) -> SavedTensor | None:
    """Of the weights that the key may stand for, take the one that the tensor is most like."""
    found = []
    for weight in weights if tensor.layout is torch.strided and tensor.is_floating_point() else ():
        part, size = weight.parts[0], weight.parts[0].size
        is_shard = not part.is_whole and tensor.numel() in (0, part.tensor.numel())
        if not is_same_name(key, part.name) or tensor.is_meta or not (tensor.numel() == size or is_shard):
            continue
        has_own_part, sums = False, []
        if tensor.numel() == size:
            saved = tensor.detach().cpu().reshape(-1)
            has_own_part = torch.equal(part.read(saved), part.tensor.detach().cpu().to(saved.dtype))
            sums = digest(whole_part(key, saved))
        shape, rounding = list(tensor.shape), _rounding(tensor)
        found.append(SavedTensor(key, part.name, shape, size, rounding, has_own_part, sums, weight.is_trained))
    return max(found, key=lambda each: (each.is_trained, each.has_own_part, bool(each.digest)), default=None)
