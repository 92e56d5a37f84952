"""The checkpoint of each role. A rank writes its own, which spares a barrier that the program under test lacks."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import transformers

from samestep.records import changes
from samestep.records.job import Job
from samestep.worker.models import tiny
from samestep.worker.refusals import Misconfigured, Unsupported

_GENERATOR, _SCORER = "AutoModelForCausalLM", "AutoModelForSequenceClassification"
#: Each role's model class, and what is added to the seed of its weights.
_ROLES = {"policy": (_GENERATOR, 0), "reference": (_GENERATOR, 0), "reward": (_SCORER, 1), "value": (_SCORER, 2)}


class Checkpoints:
    def __init__(self, job: Job, folder: Path) -> None:
        self._seed = job.seed
        self._folder = folder
        self._configs = {
            kind: tiny.tiny_config(job.model, job.layers, job.tie_embeddings) for kind in (_GENERATOR, _SCORER)
        }
        self._configs[_SCORER].num_labels = 1
        # Made now: once ZeRO-3 is set up, transformers shards even a model without weights among the ranks.
        self._skeletons = {_GENERATOR: tiny.skeleton(self._configs[_GENERATOR], getattr(transformers, _GENERATOR))}
        with contextlib.suppress(Misconfigured):  # not every architecture can score, and most trainers need none
            self._skeletons[_SCORER] = tiny.skeleton(self._configs[_SCORER], getattr(transformers, _SCORER))

    def model_class(self, role: str) -> Any:
        return getattr(transformers, self._kind(role))

    def skeleton(self, role: str) -> Any:
        return self._skeletons[self._kind(role)]

    def folder(self, role: str) -> Path:
        kind = self._kind(role)
        seed = self._seed + _ROLES[role][1]
        folder = self._folder / f"model-{seed}"
        if not folder.exists():
            tiny.write_model(folder, self._configs[kind], self._skeletons[kind], seed)
            changes.note("The models are tiny, with made-up weights, no dropout and no router loss.")
        return folder

    def _kind(self, role: str) -> str:
        if role not in _ROLES:
            raise Misconfigured(f"unknown role {role!r} (valid: {', '.join(_ROLES)})")
        if _ROLES[role][0] not in self._skeletons:
            raise Unsupported(f"this architecture has no sequence classifier to serve as the {role} model")
        return _ROLES[role][0]
