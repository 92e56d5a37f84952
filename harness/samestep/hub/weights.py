"""Which files are weights."""

from __future__ import annotations

import re

from samestep.hub.routes import Repo

#: A format of weights, also in parts, as in `model.gguf.part1of2` and `model.ckpt.data-00000-of-00001`.
_FORMATS = re.compile(
    r"\.(safetensors|bin|pt|pth|pt2|pte|ckpt|distcp|h5|hdf5|keras|pb|tflite|msgpack|npz|gguf|ggml|onnx|onnx[._]data|ort"
    r"|ot|nemo|mlmodel|pdparams|engine|llamafile)([._-](part|data|split)?[-_\d]+(of[-\d]+)?)?\s*$",
    re.IGNORECASE,
)
#: The largest tokenizers have about a third of this.
LARGEST_OTHER_FILE = 100 * 10**6


def are_weights(repo: Repo, name: str, size: int | None) -> bool:
    return repo.kind != "datasets" and (bool(_FORMATS.search(name)) or (size or 0) > LARGEST_OTHER_FILE)
