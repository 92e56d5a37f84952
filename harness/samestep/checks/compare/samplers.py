"""Holding the weights that generated a batch against the policy's, after each of its updates."""

from __future__ import annotations

import bisect
import collections
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import safetensors.numpy

from samestep.checks.compare.tensors import Tensors, norm
from samestep.records.rollouts import Generation, PolicyLog, version_name

#: The unit in the last place of each type, as a share of the value.
_SPACING = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
#: The size of a sketch that is a projection, and not the tensor itself.
_PROJECTED = 16 * 4093
#: Merging an adapter may round a few elements otherwise than it is done here.
_FEW = 16
_ADDED_BY_PEFT = re.compile(r"base_model\.model\.|base_layer\.|modules_to_save\.default\.")


@dataclass(frozen=True)
class Comparison:
    """One generation's weights against one trained model."""

    generation: Generation
    #: The number of updates before it.
    version: int
    #: The tensors that are not the policy's, each with the latest earlier version that it equals, if any.
    others: dict[str, int | None]
    compared: int
    #: Whether weights from before the first update would have shown.
    is_telling: bool


class Versions:
    """The trained models of a run, whole and with their adapters merged."""

    def __init__(self, folder: Path, logs: list[PolicyLog]) -> None:
        self._folder, self._logs = folder, logs
        self._dtypes = {_ADDED_BY_PEFT.sub("", name): dtype for log in logs for name, dtype in log.dtypes.items()}
        self._adapters = {_ADDED_BY_PEFT.sub("", path): form for log in logs for path, form in log.adapters.items()}
        self._read = functools.cache(self._read_file)
        self._policy = functools.cache(self._whole)

    def compare(self, generation: Generation) -> Comparison | None:
        """Return None if the sampler is another model, or the policy of its time is not known."""
        log = next((log for log in self._logs if log.rank in generation.ranks), self._logs[0])
        version = bisect.bisect(log.updated_at, generation.time)
        own, first, policy = self._read(generation.weights), self._read(generation.first_weights), self._policy(version)
        if not own or not policy:
            return None
        # The policy may be a part of the trained model, beside a value model of the same architecture.
        counts = collections.Counter(name.removesuffix(path) for name in policy for path in own if name.endswith(path))
        prefixes = [prefix for prefix, count in counts.items() if count == max(counts.values())]
        earliest = next(filter(None, map(self._policy, range(version + 1))))
        alike = [p for p in prefixes if all(_is_near(first[n], earliest[p + n]) for n in first if p + n in earliest)]
        was_sent = any(origin.how.startswith("sent") for origin in generation.origins.values())
        found = (self._against(prefix, generation, version) for prefix in alike or (prefixes if was_sent else ()))
        return min(found, key=lambda each: len(each.others), default=None)

    def _against(self, prefix: str, generation: Generation, version: int) -> Comparison:
        own, others, compared, is_telling = self._read(generation.weights), {}, 0, False
        for path, tensor in own.items():
            past = list(self._history(prefix + path, self._read(generation.first_weights)[path], version))
            if not past or past[0][0] != version or past[0][1].shape != tensor.shape:
                continue
            dtype = max(
                (generation.origins[path].dtype, self._dtypes.get(prefix + path, "")),
                key=lambda each: _SPACING.get(each, 0),
            )
            is_exact = tensor.size != _PROJECTED and (prefix + path).removesuffix(".weight") not in self._adapters
            # A checkpoint may be rounded as it is loaded, and the engine keeps what is on disk.
            tolerance = 0.0 if is_exact else (4 * _SPACING.get(dtype, 1) + 1e-6) * norm(tensor)
            tolerance = tolerance if version else max(tolerance, _SPACING["bfloat16"] * norm(tensor))
            gaps = {number: _rounded(tensor, dtype) - _rounded(then, dtype) for number, then in past}
            now, compared = norm(gaps[version]), compared + 1
            older = next((number for number, gap in gaps.items() if norm(gap) < now / 4), None)
            is_clear = (
                tensor.size != _PROJECTED and numpy.count_nonzero(gaps[version]) >= _FEW and now > 1e-6 * norm(tensor)
            )
            if now > tolerance or (older is not None and is_clear):
                others[path] = older
            is_telling |= int(numpy.count_nonzero(gaps[version] - gaps[past[-1][0]])) >= (1 if is_exact else _FEW)
        return Comparison(generation, version, others, compared, is_telling)

    def _history(self, name: str, on_disk: Any, version: int) -> Iterator[tuple[int, Any]]:
        """A tensor of the policy at each version, the latest first. A quantized weight is known only from disk."""
        layer = name.removesuffix(".weight")
        for number in range(version, -1, -1):
            policy = self._policy(number)
            if layer not in self._adapters and name in policy:
                yield number, policy[name]
            elif name in policy and (form := self._adapters[layer]) and policy[name].size != _PROJECTED:
                factor, rank, is_transposed = form
                down, up = (policy[f"{layer}.lora_{side}.default.weight"] for side in "AB")
                change = factor * up.reshape(-1, rank) @ down.reshape(rank, -1)
                yield number, policy[name] + (change.T if is_transposed else change).ravel()
            elif not number and layer not in self._adapters:
                yield number, on_disk  # a buffer

    def _whole(self, version: int) -> Tensors:
        ranks = [self._read(version_name(log.rank, version)) for log in self._logs]
        parts = {key: sketch for sketches in reversed(ranks) for key, sketch in sketches.items()} if all(ranks) else {}
        whole: Tensors = {}
        for key, sketch in parts.items():
            name = key.rpartition("@")[0]
            if "original_module." not in name and (key.endswith("@") or f"{name}@" not in parts):
                name = _ADDED_BY_PEFT.sub("", name)
                whole[name] = whole.get(name, 0) + sketch
        return whole

    def _read_file(self, name: str | None) -> Tensors:
        file = self._folder / f"{name}.safetensors"
        return safetensors.numpy.load_file(file) if file.is_file() else {}


def _is_near(one: Any, other: Any) -> bool:
    return bool(one.shape == other.shape and norm(one - other) <= _SPACING["bfloat16"] * norm(other))


def _rounded(values: Any, dtype: str) -> Any:
    single = numpy.asarray(values, "float32")
    if dtype != "bfloat16" or single.size == _PROJECTED:
        return single.astype("float16").astype("float32") if dtype == "float16" else single
    bits = single.view("uint32")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).astype("uint32").view("float32")
