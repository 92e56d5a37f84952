"""Finding a process's models without being told of them."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from samestep.worker.hooks import after
from samestep.worker.observe.meter import meter
from samestep.worker.observe.parts import Weight, offset_in, weight_of, weights_of
from samestep.worker.refusals import own_work
from samestep.worker.shrink.stored import is_running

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
        #: By name, the shape of each parameter before tensor parallelism cuts it, if the script has said so.
        self.whole_shapes: dict[str, tuple[int, ...]] = {}

    def install(self) -> None:
        for method in ("__init__", "__setstate__"):  # a deep copy is made without the first
            after(torch.nn.Module, method, self._note_module)
        after(torch.optim.Optimizer, "__init__", lambda made: self._optimizers.setdefault(next(self._count), made))

    def _note_module(self, module: Any) -> None:
        if not is_running():  # samestep's own models, such as an engine's copy, are none of the script's
            self._modules[next(self._count)] = module

    def forget_modules(self) -> None:
        self._modules.clear()

    def optimized(self) -> list[Any]:
        """The parameters of all optimizers."""
        groups = (group for optimizer in list(self._optimizers.values()) for group in optimizer.param_groups)
        return list({id(parameter): parameter for group in groups for parameter in group["params"]}.values())

    def learning_rates(self) -> list[float]:
        groups = (group for optimizer in list(self._optimizers.values()) for group in optimizer.param_groups)
        return sorted({float(group["lr"]) for group in groups if group["params"] and group.get("lr") is not None})

    def weights(self) -> list[Weight]:
        seen: set[int] = set()
        weights = [
            weight for prefix, model in self.roots() for weight in weights_of(model, prefix, seen, self.whole_shapes)
        ]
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
        own = {id(weight.stepped.tensor) for weight in weights if weight.stepped}
        flats = [parameter for key, parameter in optimized.items() if key not in own]
        return {
            part.name
            for part in (weight.stepped for weight in weights if weight.stepped and not weight.has_master_copy)
            if id(part.tensor) not in optimized and all(offset_in(flat, part.tensor) is None for flat in flats)
        }

    def roots(self) -> list[tuple[str, Any]]:
        """Return each model that is no part of another, with the prefix of its weights' names."""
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


@contextlib.contextmanager
def reading_weights() -> Iterator[None]:
    """The script may be evaluating in inference mode, whose tensors cannot be changed later."""
    with (
        own_work("read or set the weights"),
        meter.paused(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C.DisableTorchFunction(),
        torch.autocast("cpu", enabled=False),
    ):
        yield
