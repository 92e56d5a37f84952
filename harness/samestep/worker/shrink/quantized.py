"""A tiny checkpoint holds plain weights. It still allows and forbids what the published, quantized one does."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import transformers

from samestep.records import changes
from samestep.virtual.core import hollow
from samestep.worker.refusals import Unsupported
from samestep.worker.shrink import architecture

#: For each model whose quantization was dropped, what its quantizer would tell a Trainer.
_quantizers: weakref.WeakKeyDictionary[Any, SimpleNamespace] = weakref.WeakKeyDictionary()


def load_in_place_of(name: str, config: Any, options: dict[str, Any]) -> Callable[[Any], Any]:
    """Take the stored quantization out of `config`. Returns a function to call with the model once it is loaded."""
    found = [vars(each).pop("quantization_config", None) for each in architecture.all_configs(config)]
    stored = _as_dict(next(filter(None, found), None))
    if stored.get("load_in_4bit") or stored.get("load_in_8bit"):
        options["quantization_config"] = transformers.BitsAndBytesConfig.from_dict(stored)
        changes.note(f"The model {name} is stored quantized by bitsandbytes, and was quantized as it loaded instead.")
        stored = {}
    elif stored:
        method = getattr(method := stored.get("quant_method"), "value", method)
        if hollow.is_on:
            raise Unsupported(f"the memory of {name} cannot be measured, since it is stored quantized by {method}")
        stored |= _as_dict(options.pop("quantization_config", None)) | {"quant_method": method}
        changes.note(f"The model {name} is stored quantized by {method}, and was loaded without quantization.")

    def remember(model: Any) -> Any:
        if stored and not stored.get("dequantize") and isinstance(model, transformers.PreTrainedModel):
            _quantizers[model] = _answers(stored)
        return model

    return remember


def make_trainer(folder: Path, initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Stand in for `Trainer.__init__`, which refuses to train what a quantizer forbids."""
    with contextlib.ExitStack() as stack:
        for model, quantizer in list(_quantizers.items()):
            stack.enter_context(mock.patch.multiple(model, create=True, is_quantized=True, hf_quantizer=quantizer))
        initialize(*args, **kwargs)


def _as_dict(config: Any) -> dict[str, Any]:
    return dict(config if isinstance(config, dict) else {**vars(config), **config.to_dict()}) if config else {}


def _answers(stored: dict[str, Any]) -> SimpleNamespace:
    """A quantizer's constructor needs its GPU kernels, so it is asked without one. What it cannot say is allowed."""
    answers = SimpleNamespace(quantization_config=SimpleNamespace(**stored), is_trainable=True, is_qat_trainable=True)
    quantizers = getattr(sys.modules.get("transformers.quantizers.auto"), "AUTO_QUANTIZER_MAPPING", {})  # from 4.38 on
    if kind := quantizers.get(stored["quant_method"]):
        quantizer = object.__new__(kind)
        quantizer.quantization_config = answers.quantization_config
        for question in ("is_trainable", "is_qat_trainable"):
            with contextlib.suppress(AttributeError, ImportError):
                setattr(answers, question, getattr(quantizer, question))
    return answers
