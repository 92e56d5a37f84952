"""The tiny checkpoints of one check, which all its ranks and runs share."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from samestep.records import changes
from samestep.worker.compat import loading_api
from samestep.worker.refusals import Misconfigured
from samestep.worker.shrink import architecture, trial
from samestep.worker.shrink.weights import weight

#: A shrunk model may have this many parameters. Two tables for the largest vocabularies take a quarter of them.
_MOST_PARAMETERS = 150_000_000
#: The file in a checkpoint that says, in one sentence, what the checkpoint stands in for.
_NOTE = "change.txt"


def written_once(folder: Path, key: str, write: Callable[[Path], str]) -> Path:
    """Return the checkpoint that `key` describes, and note the change that it makes.

    The first process to ask has `write` fill the checkpoint and word the note. The others wait for it.
    """
    target = folder / f"tiny-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            draft = target.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)  # its writer failed or was stopped
            draft.mkdir()
            with trial.plain_torch():
                (draft / _NOTE).write_text(write(draft))
            draft.rename(target)
    changes.note((target / _NOTE).read_text())
    return target


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn any failure into a refusal to shrink `what`."""
    try:
        yield
    except (Misconfigured, ImportError):  # a missing package would be missing at any size
        raise
    except Exception as error:
        advice = "give the script a small model, or pass --full-size if this one fits in memory"
        raise Misconfigured(f"cannot shrink {what} ({architecture.one_line(error)}); {advice}") from error


def save(tensors: dict[str, Any], file: Path) -> None:
    safetensors.torch.save_file(tensors, file, metadata={"format": "pt"})


def count(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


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
        return {
            name: weight(name, tuple(value.shape), seed) if value.is_meta else value.contiguous().clone()
            for name, value in loading_api.in_checkpoint_format(model, tensors).items()
        }

    def check_size(self, config: Any) -> None:
        if (model := self.on_meta(config)) is not None and count(model) > _MOST_PARAMETERS:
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
