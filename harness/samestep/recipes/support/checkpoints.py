"""The checkpoint of each role. A rank writes its own, which spares a barrier that the program under test lacks."""

from __future__ import annotations

import contextlib
import copy
from pathlib import Path
from typing import Any

import transformers

from samestep.recipes.support import tiny
from samestep.records import changes
from samestep.records.script import Training
from samestep.worker.compat import transformers_api
from samestep.worker.refusals import CannotShrink, Misconfigured, Unsupported

_GENERATOR, _SCORER = "generator", "scorer"
#: Each role's kind of model, and what is added to the seed of its weights.
_ROLES = {"policy": (_GENERATOR, 0), "reference": (_GENERATOR, 0), "reward": (_SCORER, 1), "value": (_SCORER, 2)}


class Checkpoints:
    """Makes the tiny models of one rank, and writes each one's checkpoint when it is first asked for."""

    def __init__(self, job: Training, folder: Path) -> None:
        self._seed = job.seed
        self._folder = folder
        # Made now: once ZeRO-3 is set up, transformers shards even a model without weights among the ranks.
        config, generator = _generator(job)
        self._configs = {_GENERATOR: config, _SCORER: copy.deepcopy(config)}
        self._configs[_SCORER].num_labels = 1
        self._classes = {
            _GENERATOR: transformers_api.generator_class(config),
            _SCORER: transformers.AutoModelForSequenceClassification,
        }
        self._models = {_GENERATOR: generator}
        # Asked first, because transformers imports every model that can score in order to word its refusal.
        if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            with contextlib.suppress(Exception):  # most trainers need none
                self._models[_SCORER] = tiny.skeleton(self._configs[_SCORER], self._classes[_SCORER])

    def model_class(self, role: str) -> Any:
        return self._classes[self._kind(role)]

    def skeleton(self, role: str) -> Any:
        """A model to read the layers of, which may lack its weights."""
        return self._models[self._kind(role)]

    def folder(self, role: str) -> Path:
        kind = self._kind(role)
        seed = self._seed + _ROLES[role][1]
        folder = self._folder / f"model-{seed}"
        if not folder.exists():
            tiny.write_model(folder, self._configs[kind], self._models[kind], seed)
            changes.note("The models are tiny, with made-up weights, and without dropout or a router's jitter.")
        return folder

    def _kind(self, role: str) -> str:
        if role not in _ROLES:
            raise Misconfigured(f"unknown role {role!r} (valid: {', '.join(_ROLES)})")
        if _ROLES[role][0] not in self._models:
            raise Unsupported(f"this architecture has no sequence classifier to serve as the {role} model")
        return _ROLES[role][0]


def _generator(job: Training) -> tuple[Any, Any]:
    """The policy's config, and a model to read its layers from. Any but a built-in one has been tried."""
    config = tiny.tiny_config(job)
    model_class = transformers_api.generator_class(config)
    if job.model in tiny.BUILT_IN:
        return config, tiny.skeleton(config, model_class)
    try:
        return config, tiny.tried_model(job.model, config, model_class, job.seed)
    except CannotShrink:
        if "/" in job.model or (completed := tiny.tiny_config(job, completed=True)).to_dict() == config.to_dict():
            raise
    return completed, tiny.tried_model(job.model, completed, transformers_api.generator_class(completed), job.seed)
