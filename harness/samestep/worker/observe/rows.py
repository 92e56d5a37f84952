"""Storing, recognising and joining the rows and batches of any dataset."""

from __future__ import annotations

import hashlib
import io
import operator
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

_MOST_ROWS = 1024


class Collated(NamedTuple):
    """A batch on its way from a loader's worker, with the rows that it was made of."""

    batch: Any
    #: None if the rows cannot be pickled.
    rows: bytes | None
    fingerprints: list[int]
    was_thinned: bool = False


class RecordingCollator:
    """Stands in for a loader's collator. It sees the rows first, since collators pad them and may change them."""

    def __init__(self, loader: Any, thin: Callable[[Any], Any] | None) -> None:
        self._collate, self._thin = loader.collate_fn, thin
        self._is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self._is_batched = loader.batch_sampler is not None

    def __call__(self, rows: Any) -> Collated:
        each = rows if self._is_batched else [rows]
        fingerprints = [fingerprint(row) for row in each] if self._is_stream else []
        thinned = list(map(self._thin, each)) if self._thin and isinstance(each, list) else []
        if was_thinned := any(map(operator.is_not, thinned, each)):
            rows = thinned if self._is_batched else thinned[0]
        stored = pack(rows)
        return Collated(self._collate(rows), stored, fingerprints, was_thinned)


class _Packer(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """A row is often a view, which pickle would store with the whole dataset behind it."""
        if type(value) is not torch.Tensor:
            return None
        file = io.BytesIO()
        torch.serialization.save(value.detach().to("cpu", copy=True), file)
        return file.getvalue(), value.is_cuda


class _Unpacker(pickle.Unpickler):
    def persistent_load(self, stored: Any) -> Any:
        tensor = torch.load(io.BytesIO(stored[0]), weights_only=True)
        # A cast to the tensor's own type does nothing, unless this run turns 16 bits into 32.
        return tensor.to("cuda" if stored[1] else "cpu", tensor.dtype)


def pack(value: Any) -> bytes | None:
    file = io.BytesIO()
    try:
        _Packer(file).dump(value)
    except Exception:  # an object's own `__reduce__` may raise anything
        return None
    return file.getvalue()


def unpack(stored: bytes) -> Any:
    return _Unpacker(io.BytesIO(stored)).load()


def fingerprint(row: Any) -> int:
    """A number that is the same for rows of the same content. Their pickled bytes are not."""
    digest = hashlib.blake2b(digest_size=6)

    def add(value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.is_nested:
            add(list(value.unbind()))
        elif isinstance(value, torch.Tensor):
            value = (value.to_local() if hasattr(value, "to_local") else value).detach().cpu().to_dense().contiguous()
            digest.update((value.double() if value.is_floating_point() else value).numpy().tobytes())
        elif isinstance(value, Mapping):
            add([(key, value[key]) for key in value])
        elif isinstance(value, list | tuple) and not all(type(item) is int for item in value):
            for item in value:
                add(item)
        elif hasattr(value, "tobytes"):
            digest.update(value.tobytes())
        elif hasattr(value, "__dict__") and not callable(value):
            add([item for item in vars(value).values() if not hasattr(item, "__dict__") or torch.is_tensor(item)])
        else:
            digest.update(repr(value).encode(errors="replace") + b"\0")

    add(row)
    return int.from_bytes(digest.digest(), "big")


def tensors_in(value: Any) -> Iterator[Any]:
    """The plain, dense tensors of a batch or of a module's arguments."""
    if type(value) is torch.Tensor:
        if value.layout is torch.strided and not value.is_nested and torch._C._has_storage(value) and not value.is_meta:
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def row_fingerprints(batch: Any) -> list[int]:
    """One for each row of a tensor, whatever type it is computed in."""
    content = batch.detach().cpu()[:_MOST_ROWS]
    content = (content.float() if content.is_floating_point() else content).contiguous().numpy()
    return [zlib.crc32(row.tobytes()) for row in content]


def collate_together(groups: list[Any], loader: Any) -> Any:
    """One batch from the rows of several, padded as the loader would pad them if it had drawn them at once."""
    collate: Callable[[Any], Any] = loader.collate_fn
    if loader.batch_sampler is not None and all(isinstance(group, list) for group in groups):
        return collate([row for group in groups for row in group])
    return _concatenate([collate(group) for group in groups])  # the dataset makes its own batches


def _concatenate(batches: list[Any]) -> Any:
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, Mapping):
        return {key: _concatenate([batch[key] for batch in batches]) for key in first}
    if isinstance(first, list | tuple):
        return [_concatenate(list(items)) for items in zip(*batches, strict=True)]
    return torch.cat(batches)


def piece_of(batch: Any, index: int, pieces: int) -> Any:
    """Return one of the pieces into which nn.DataParallel cuts a batch. The `index` goes round."""
    if isinstance(batch, Mapping):
        return {key: piece_of(value, index, pieces) for key, value in batch.items()}
    return batch.tensor_split(pieces)[index % pieces] if torch.is_tensor(batch) and batch.dim() else batch


def random_state() -> dict[str, Any]:
    state = {"python": random.getstate(), "torch": torch.get_rng_state().tolist()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state().tolist()
    if "numpy" in sys.modules:
        state["numpy"] = sys.modules["numpy"].random.get_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    for name, set_state in (("torch", torch.set_rng_state), ("cuda", torch.cuda.set_rng_state)):
        if name in state:
            set_state(torch.tensor(state[name], dtype=torch.uint8, device="cpu"))
    if "numpy" in state and "numpy" in sys.modules:
        sys.modules["numpy"].random.set_state(state["numpy"])


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
