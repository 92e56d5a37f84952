"""A case, and the id that names it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from samestep.scenario.requirements import requirement_label
from samestep.scenario.schema import Expectation
from samestep.scenario.settings import Settings, StackSetting

_DEFAULT = Settings()


@dataclass(frozen=True)
class Case:
    id: str
    settings: Settings
    scenario: str = ""
    #: None for a case that was made in Python.
    file: Path | None = None
    expectations: tuple[Expectation, ...] = ()
    #: Where `stack` is a matrix axis, its first value: cases on the others are compared with it.
    baseline: StackSetting | None = None


def trainer_label(trainer: str) -> str:
    return trainer.rpartition(":")[2]


def mode_label(parallelism: str) -> str:
    return Path(parallelism).stem if "/" in parallelism else parallelism


def case_id(settings: Settings, varying: Collection[str] = ()) -> str:
    """Trainer, mode, and what differs from the defaults, so that an id outlasts additions to the matrix.

    Settings that are long to spell or do not change what is tested appear only if they are `varying`.
    """
    parts = [trainer_label(settings.trainer), mode_label(settings.parallelism), *variant_labels(settings, varying)]
    # What remains is safe in a file name and in a -k expression.
    return re.sub(r"[^\w.+-]+", "_", "-".join(parts))


def _pairs(mapping: Mapping[str, object]) -> str:
    return "+".join(f"{key}_{value}" for key, value in mapping.items())


def variant_labels(settings: Settings, varying: Collection[str] = ()) -> list[str]:
    labels = {
        "quantization": settings.quantization,
        "adapter": settings.adapter if settings.quantization == "none" else "",
        "precision": settings.precision,
        "model": settings.model.rpartition("/")[2],
        "tie_embeddings": "tied" if settings.tie_embeddings else "untied",
        "load_by": "by_path",
        "ref_model": f"{settings.ref_model}_ref",
        "gpus": f"gpus{settings.gpus}" if settings.mode.distributed or settings.mode.splits_layers else "",
        "nodes": f"nodes{settings.nodes}",
        "first_gpu": f"from{settings.first_gpu}",
        "choose_gpus_by": f"by_{settings.choose_gpus_by}",
        "grad_accum": f"accum{settings.grad_accum}",
    }
    if varying:
        stack = settings.stack
        on_request = {
            "batch_size": f"batch{settings.batch_size}",
            "layers": f"layers{settings.layers}",
            "steps": f"steps{settings.steps}",
            "steps_per_epoch": f"epoch{settings.steps_per_epoch}",
            "ragged_rows": "even_rows",
            "resume_at": f"resume{settings.resume_at}",
            "seed": f"seed{settings.seed}",
            "timeout": f"timeout{settings.timeout:g}",
            "checks": "+".join(settings.checks) or "unchecked",
            "trainer_args": _pairs(settings.trainer_args),
            "params": _pairs(settings.params),
            "stack": "+".join([*map(requirement_label, stack.packages), *([str(stack.as_of)] if stack.as_of else [])]),
        }
        labels.update((name, label) for name, label in on_request.items() if name in varying)
    return [label for name, label in labels.items() if label and getattr(settings, name) != getattr(_DEFAULT, name)]
