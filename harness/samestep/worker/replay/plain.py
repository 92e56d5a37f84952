"""Noting what makes a run's numbers hard to compare and, in a replay only, taking it away."""

from __future__ import annotations

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from samestep.records.recording import Recording
from samestep.virtual.core.patching import after_import
from samestep.virtual.stand_ins import flash_kernel, flash_packages, hub_kernels
from samestep.worker.compat import loading_api
from samestep.worker.hooks import after, around

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def watch_randomness(recording: Recording, *, without_dropout: bool) -> None:
    """Note dropout. No other batch can be given the same masks, so replays go `without_dropout`."""

    def dropout(original: Callable[..., Any], input: Any, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
        recording.uses_dropout |= bool(p and (args[0] if args else kwargs.get("training", True)))
        return original(input, 0.0 if without_dropout else p, *args, **kwargs)

    def attend(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recording.uses_dropout |= bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
        if without_dropout:
            args, kwargs = (
                ((*args[:4], 0.0, *args[5:]), kwargs) if len(args) > 4 else (args, kwargs | {"dropout_p": 0.0})
            )
        return original(*args, **kwargs)

    def flash_rate(original: Callable[[float], float], rate: float) -> float:
        recording.uses_dropout |= bool(rate)
        return original(0.0 if without_dropout else rate)

    def note_recurrent(layer: Any) -> None:
        recording.uses_dropout |= bool(layer.dropout)
        layer.dropout *= not without_dropout

    for name in _DROPOUTS:
        around(torch.nn.functional, name, dropout)
    around(torch.nn.functional, "scaled_dot_product_attention", attend)
    around(flash_kernel, "dropout_rate", flash_rate)
    after(torch.nn.RNNBase, "__init__", note_recurrent)


def watch_reductions(recording: Recording, *, without_compression: bool) -> None:
    """Note DDP's hooks that compress gradients. Their error would hide a fault, so replays go `without_compression`."""

    def register(original: Callable[..., None], model: Any, state: Any, hook: Any) -> None:
        is_lossy = re.search("compress|powerSGD|quantization", getattr(hook, "__name__", "")) is not None
        if is_lossy and hook.__module__.startswith("torch."):
            recording.compresses = True
            if without_compression:
                return
        original(model, state, hook)

    around(torch.nn.parallel.DistributedDataParallel, "register_comm_hook", register)


def _widened(value: Any) -> Any:
    return torch.float32 if value is torch.bfloat16 or value is torch.float16 else value


def _call_widened(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


def _allocate_widened(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A tensor without elements keeps its type, because `torch.load` and pickle make one to lay over stored bytes."""
    made = _call_widened(original, *args, **kwargs)
    return made if made.numel() else original(*args, **kwargs)


def _widen_attributes(settings: Any) -> None:
    vars(settings).update({name: _widened(value) for name, value in vars(settings).items()})


def compute_in_fp32() -> None:
    """Turn every request for a 16-bit type into one for 32 bits, in which a small fault is not lost in rounding."""
    for owner, name in ((torch.Tensor, "to"), (torch.Tensor, "type"), (torch, "set_default_dtype")):
        around(owner, name, _call_widened)
    around(torch, "empty", _allocate_widened)
    for name in ("half", "bfloat16"):
        around(torch.Tensor, name, lambda _, tensor, **kwargs: tensor.float(**kwargs))
    for kind in (torch.autocast, torch.amp.GradScaler):
        after(kind, "__init__", lambda made: setattr(made, "_enabled", False))
    # Flash attention has no kernels for fp32, so its stand-in takes over on real GPUs too.
    flash_kernel.dtypes.add(torch.float32)
    flash_packages.provide(only_if_installed=True)
    after_import("kernels", hub_kernels.stand_in_for_flash_attention)

    def widen_fsdp(module: ModuleType) -> None:
        for name in ("MixedPrecision", "MixedPrecisionPolicy"):
            if hasattr(module, name):
                after(getattr(module, name), "__init__", _widen_attributes)

    def read_deepspeed_config(original: Callable[..., None], config: Any, values: dict[str, Any]) -> None:
        narrow = ("fp16", "bf16", "bfloat16", "torch_autocast", "data_types", "communication_data_type")
        original(config, {key: value for key, value in values.items() if key not in narrow})

    def widen_models(module: ModuleType) -> None:
        load = module.PreTrainedModel.from_pretrained.__func__

        def load_in_fp32(kind: Any, *args: Any, **kwargs: Any) -> Any:
            others = {name: value for name, value in kwargs.items() if name not in ("dtype", "torch_dtype")}
            return load(kind, *args, **others, **loading_api.dtype_argument(torch.float32))

        module.PreTrainedModel.from_pretrained = classmethod(load_in_fp32)

    after_import("torch.distributed.fsdp", widen_fsdp)
    after_import(
        "deepspeed.runtime.config", lambda m: around(m.DeepSpeedConfig, "_initialize_params", read_deepspeed_config)
    )
    after_import("transformers.modeling_utils", widen_models)
    after_import(
        "transformers.utils.quantization_config", lambda m: after(m.BitsAndBytesConfig, "__init__", _widen_attributes)
    )
