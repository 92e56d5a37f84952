"""Building a transformers model at any size, and making up the tensors of its checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from samestep.virtual.core import hollow
from samestep.worker.compat import loading_api
from samestep.worker.shrink import trial
from samestep.worker.shrink.stored import count
from samestep.worker.shrink.weights import weight

#: A shrunk model may have this many parameters. Two tables for the largest vocabularies take a quarter of them.
_MOST_PARAMETERS = 150_000_000


@dataclasses.dataclass
class Blueprint:
    """A model's class and the further arguments of its constructor, from which it can be built at any size."""

    model_class: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)

    def key(self, *configs: Any) -> str:
        plain = [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, int | float | str)]
        texts = [config.to_json_string(use_diff=False) for config in configs]
        return repr([self.model_class.__qualname__, plain, list(self.kwargs), texts])

    def build(self, config: Any) -> Any:
        """Build the model, and leave its weights unset."""
        with trial.without_drawing():
            return self.model_class(trial.plain_config(config), *self.args, **self.kwargs)

    def build_with_weights(self, config: Any) -> Any:
        self.check_size(config)
        model = self.build(config)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(weight(name, tuple(parameter.shape), 0))
        return model

    def on_meta(self, config: Any) -> Any:
        """Return the model with shapes alone, or None if its constructor needs values."""
        with contextlib.suppress(Exception), torch.device("meta"):
            return self.build(config)
        return None

    def make_weights(self, config: Any, seed: int) -> dict[str, Any]:
        """Make the tensors of a checkpoint. They go by their published names, which outlast releases."""
        self.check_size(config)
        model = trial.without_weights(lambda: self.build(config))
        tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
        tensors = {name: value for name, value in model.state_dict().items() if name not in tied}
        # What loading needs depends on the type in which the weights are published.
        dtype = (hollow.is_on and loading_api.stored_dtype(config)) or torch.float32
        return {
            name: weight(name, tuple(value.shape), seed).to(dtype) if value.is_meta else value.contiguous().clone()
            for name, value in loading_api.in_checkpoint_format(model, tensors).items()
        }

    def check_size(self, config: Any) -> None:
        if not hollow.is_on and (model := self.on_meta(config)) is not None and count(model) > _MOST_PARAMETERS:
            raise MemoryError(f"it would still have {count(model):,} parameters")

    def load(self, load: Callable[..., Any], config: Any, weights: dict[str, Any]) -> Any:
        """Have the library's `load` put `weights` into a plain model."""
        options = {**self.kwargs, **loading_api.dtype_argument(torch.float32), "state_dict": dict(weights)}
        return load(self.model_class, None, *self.args, config=trial.plain_config(config), **options)

    def try_out(self, model: Any, full: Any) -> str:
        """Try the shrunk `model`, and say how it differs from that of the config `full`."""
        full_size = self.on_meta(full)
        trial.try_model(model, full_size)
        if hasattr(model, "get_image_features"):
            trial.try_images(self.on_meta(model.config), full_size)
        before = "" if full_size is None else f"from {count(full_size):,} "
        return f"was shrunk {before}to {count(model):,} parameters"
