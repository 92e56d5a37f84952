"""`liger_kernel` for a stack that lacks it. An installed Liger keeps its Python code; see `liger_kernels`."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from samestep.records import changes
from samestep.virtual.core.refusals import refuse, refused_class
from samestep.virtual.stand_ins import packages

ADVICE = "Add --with liger-kernel to run Liger's own code."
#: Trainers pass these to a forward that Liger has patched. They only save memory or add a metric.
_HINTS = ("skip_logits", "return_token_accuracy")


def _keep_layers(*args: Any, model: Any = None, **options: Any) -> None:
    """Liger's layers compute what the model's own do, so those are their plain implementations."""
    changes.note("Liger is not installed, so the model's own layers and loss stood in for Liger's.")
    if model is not None:
        model.register_forward_pre_hook(_drop_hints, with_kwargs=True)


def _drop_hints(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if kwargs.pop("use_token_scaling", False):
        refuse("Token scaling without Liger's own loss", ADVICE)()
    return args, {name: value for name, value in kwargs.items() if name not in _HINTS}


def _keep_layers_of(model: Any, **options: Any) -> None:
    _keep_layers(model=model)


class _AutoModel:
    @staticmethod
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        switches = ("rope", "cross_entropy", "fused_linear_cross_entropy", "rms_norm", "layer_norm", "swiglu", "geglu")
        load = importlib.import_module("transformers").AutoModelForCausalLM.from_pretrained
        model = load(*args, **{name: value for name, value in kwargs.items() if name not in switches})
        _keep_layers_of(model)
        return model


def _member(path: str) -> Any:
    name = path.rpartition(".")[2]
    if name.startswith("apply_liger_kernel_to_") or name == "_apply_liger_kernel":
        return _keep_layers
    if name in ("LigerCrossEntropyLoss", "LigerFusedLinearCrossEntropyLoss"):
        return getattr(importlib.import_module(f"{__package__}.liger_losses"), name)
    known = {"_apply_liger_kernel_to_instance": _keep_layers_of, "AutoLigerKernelForCausalLM": _AutoModel}
    if name in ("transformers", "monkey_patch"):
        return importlib.import_module(path)
    return known.get(name) or refused_class(f"{path}, for which there is no stand-in,", ADVICE)


def provide() -> None:
    if not packages.is_installed("liger_kernel"):
        fill = functools.partial(packages.answer_any_name, make=_member)
        packages.provide(packages.Package("liger_kernel", "0.8.7", fill))
