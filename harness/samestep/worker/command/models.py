"""Finding a command's models without being told of them, and carrying their weights from one run to another."""

from __future__ import annotations

import collections
import contextlib
import gc
import hashlib
import itertools
import math
import pickle
import weakref
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

import torch

from samestep.worker.command import rows
from samestep.worker.hooks import after
from samestep.worker.recorder.meter import meter
from samestep.worker.recorder.parts import Part, Weight, offset_in, weight_of, weights_of
from samestep.worker.refusals import own_work

#: The classes that only wrap a model, with the attribute that holds it.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
}


class Models:
    """Knows every module and optimizer of a process, and names their weights alike under any wrapper.

    A weight's name starts with its model's class and that model's place among those of the class, in order of creation.
    """

    def __init__(self) -> None:
        self._count = itertools.count()
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_collected = False
        #: In a replay, the recorded name of each weight that has another here.
        self.recorded_names: dict[str, str] = {}

    def install(self) -> None:
        for method in ("__init__", "__setstate__"):  # a deep copy is made without the first
            after(torch.nn.Module, method, lambda module: self._modules.setdefault(next(self._count), module))
        after(torch.optim.Optimizer, "__init__", lambda made: self._optimizers.setdefault(next(self._count), made))

    def optimized(self) -> list[Any]:
        """The parameters of all optimizers."""
        groups = (group for optimizer in list(self._optimizers.values()) for group in optimizer.param_groups)
        return list({id(parameter): parameter for group in groups for parameter in group["params"]}.values())

    def learning_rates(self) -> list[float]:
        groups = (group for optimizer in list(self._optimizers.values()) for group in optimizer.param_groups)
        return sorted({float(group["lr"]) for group in groups if group["params"] and group.get("lr") is not None})

    def weights(self) -> list[Weight]:
        seen: set[int] = set()
        weights = [weight for prefix, model in self._roots() for weight in weights_of(model, prefix, seen)]
        stepped = [weight.stepped.tensor for weight in weights if weight.stepped]
        loose = (
            parameter
            for parameter in self.optimized()
            if id(parameter) not in seen and all(offset_in(parameter, piece) is None for piece in stepped)
        )
        names = (f"loose#0:the parameter outside any module, number {number}" for number in itertools.count(1))
        weights += [weight_of(name, tensor) for tensor, name in zip(loose, names, strict=False)]
        renamed = (self.recorded_names.get(weight.parts[0].name) if weight.parts else None for weight in weights)
        return [weight.named(name) if name else weight for weight, name in zip(weights, renamed, strict=True)]

    def left_to_others(self, weights: list[Weight]) -> set[str]:
        """The names that no optimizer here trains. A stage of a pipeline may keep stale copies of the other stages."""
        optimized = {id(parameter): parameter for parameter in self.optimized()}
        return {
            part.name
            for part in (weight.stepped for weight in weights if weight.stepped)
            if id(part.tensor) not in optimized
            and all(offset_in(flat, part.tensor) is None for flat in optimized.values())
        }

    def _roots(self) -> list[tuple[str, Any]]:
        if not self._has_collected:
            gc.collect()  # a model that is gone must not take a name from one that is not
            self._has_collected = True
        modules = dict(self._modules.items())
        order = {id(module): position for position, module in modules.items()}
        children = {id(child) for module in modules.values() for child in module._modules.values()}
        roots = []
        for root in (module for module in modules.values() if id(module) not in children):
            inner = root
            while attribute := next(
                (_WRAPPERS[k.__name__] for k in type(inner).__mro__ if k.__name__ in _WRAPPERS), None
            ):
                inner = getattr(inner, attribute)
            if any(not tensor.is_meta for tensor in itertools.chain(root.parameters(), root.buffers())):
                roots.append((order.get(id(inner), math.inf), type(inner).__name__.removeprefix("FSDP"), root))
        counts: dict[str, Any] = collections.defaultdict(itertools.count)
        return [(f"{kind}#{next(counts[kind])}:", root) for _, kind, root in sorted(roots, key=lambda found: found[0])]


class WeightWriter:
    """Stores the weights that each step of a recorded run starts from. Unchanged ones are stored once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._checksums: dict[str, int] = {}
        self._taken: list[Part] = []

    def take(self, weights: list[Weight]) -> None:
        """Other ranks than the first may hold other weights, as the stages of a pipeline do, or shards of the same."""
        self._taken = [
            weight.parts[0].on_cpu() for weight in weights if weight.parts and weight.parts[0].tensor.numel()
        ]

    def write(self, step: int, rank: int, stale: Set[str]) -> None:
        """Weights that may be `stale` here go into a file that is read before all others."""
        for part in self._taken:
            if self._checksums.get(part.key) != (checksum := part.checksum()):
                self._checksums[part.key] = checksum
                if is_first_to_store(self._folder, "weights", step, part.key, checksum):
                    prefix = "stale-" if part.name in stale else ""
                    with (self._folder / f"weights-{step}-{prefix}{rank}").open("ab") as file:
                        pickle.dump((part.name, part.frame, part.box, rows.pack(part.tensor)), file)
        self._taken = []


@contextlib.contextmanager
def reading_weights() -> Iterator[None]:
    """The script may be evaluating in inference mode, whose tensors cannot be changed later."""
    with (
        own_work("read or set the weights"),
        meter.paused(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def is_first_to_store(folder: Path, *content: object) -> bool:
    """Whether no other rank stores the same. Of the ranks that ask at once, one is told so."""
    try:
        (folder / f"claim-{hashlib.blake2b(repr(content).encode(), digest_size=12).hexdigest()}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class WeightReader:
    """Gives a replay the weights of its recording before each step, so that no difference can add up."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._wholes: dict[str, Any] = {}
        self._step = 0

    def give(self, models: Models, step: int) -> None:
        while self._step < step:
            self._step += 1
            # Where ranks differ, as in their running statistics, the first rank's copy is read last.
            for path in sorted(self._folder.glob(f"weights-{self._step}-*"), reverse=True):
                self._read(path)
        self._match_names(models)
        for part in (part for weight in models.weights() for part in (*weight.parts, *weight.master_copies)):
            whole = self._wholes.get(part.name)
            if whole is not None and whole.numel() == math.prod(part.frame):
                part.tensor.data.copy_(whole.view(part.frame)[part.box])

    def _match_names(self, models: Models) -> None:
        """One process may nest its modules otherwise than a rank does, and has those of all stages of a pipeline."""
        sizes = {weight.parts[0].name: math.prod(weight.parts[0].frame) for weight in models.weights() if weight.parts}
        unclaimed = collections.defaultdict(list)
        for name in sorted(self._wholes.keys() - sizes.keys()):
            unclaimed[_path_of(name)[0], self._wholes[name].numel()].append(name)
        unknown = [name for name in sizes if name not in self._wholes]
        pairs = [
            (_likeness(own, name), own, name) for own in unknown for name in unclaimed[_path_of(own)[0], sizes[own]]
        ]
        taken: set[str] = set()
        for _, own, name in sorted(pairs, key=lambda pair: pair[0], reverse=True):
            if own not in models.recorded_names and name not in taken:
                models.recorded_names[own] = name
                taken.add(name)

    def _read(self, path: Path) -> None:
        with path.open("rb") as file:
            while file.peek(1):
                name, frame, box, stored = pickle.load(file)
                tensor = rows.unpack(stored)
                if name not in self._wholes or self._wholes[name].numel() != math.prod(frame):
                    self._wholes[name] = tensor.new_zeros(math.prod(frame))
                self._wholes[name].view(frame)[box] = tensor


def _path_of(name: str) -> list[str]:
    """The attributes that lead to a weight, the innermost first."""
    return [word for word in reversed(name.partition(":")[2].split(".")) if word != "module"]


def _likeness(own: str, other: str) -> int:
    return [*(one == two for one, two in zip(_path_of(own), _path_of(other), strict=False)), False].index(False)
