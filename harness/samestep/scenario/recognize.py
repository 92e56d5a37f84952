"""Telling scenario files from the other YAML files of a repository."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from samestep.errors import UsageError
from samestep.records.layout import MODES
from samestep.scenario import user_config, vocabulary
from samestep.scenario.document import read_document, read_text
from samestep.scenario.names import known_name, nearest_name
from samestep.scenario.schema import ScenarioFile
from samestep.scenario.values import as_list

_TELLING_KEYS: dict[str, Collection[str]] = {"trainer": vocabulary.TRAINERS, "parallelism": MODES}
_TELLING_WORD = re.compile(r"trainer|parallelism|quantization|grad_accum|command", re.IGNORECASE)
_KEY_AT_MARGIN = re.compile(r"^([A-Za-z_][\w-]*) *:", re.MULTILINE)


def looks_like_scenario(path: Path, *, named: bool = False) -> bool:
    """Whether to collect a file. A scenario with a slip in it still counts, so that the slip is reported.

    A file that the user `named` needs less evidence than one that was found in a folder.
    """
    if path.suffix.lower() not in vocabulary.SUFFIXES or not path.is_file():
        return False
    if path.stem.lower().endswith(".samestep"):
        return True
    try:
        text = read_text(path)
    except UsageError:
        return False
    keys = _KEY_AT_MARGIN.findall(text)
    if named and keys and 2 * sum(map(_is_scenario_key, keys)) > len(keys):
        return True
    if not _TELLING_WORD.search(text):
        return False
    try:
        data = read_document(path).data
    except UsageError:
        return bool({"matrix", "include", "parallelism"} & set(keys)) and all(map(_is_scenario_key, keys))
    if not isinstance(data, dict):
        return False
    top = {key.lower(): value for key, value in data.items()}
    known = sum(map(_is_scenario_key, top))
    if "command" in top:  # other tools' files have a command too, among keys of their own
        return known == len(top) and bool({"gpus", "matrix", "include"} & top.keys())
    if any(map(_names_a_run, [top.get("matrix"), *as_list(top.get("include"))])):
        return 2 * known >= len(top)
    if isinstance(matrix := top.get("matrix"), dict) and matrix and known == len(top):
        return all(map(_is_scenario_key, matrix))
    # Without a matrix, many training configs look alike. Few of them name a mode as we do.
    slips = int(len(top) > 2 and _names_a_run({"parallelism": top.get("parallelism")}))
    return _names_a_run(top) and known >= len(top) - slips


def _is_scenario_key(key: str) -> bool:
    return bool(known_name(key, ScenarioFile.model_fields) or nearest_name(key, ScenarioFile.model_fields, 0.85))


def _names_a_run(section: Any) -> bool:
    if isinstance(section, dict) and "command" in section:
        return all(map(_is_scenario_key, section))
    return isinstance(section, dict) and any(
        isinstance(value, str)
        and (_is_own_file(key, value) or known_name(value, names) or nearest_name(value, names, 0.65))
        for key, values in section.items()
        if (names := _TELLING_KEYS.get(key.lower()))
        for value in as_list(values)
    )


def _is_own_file(key: str, value: str) -> bool:
    return ".py:" in value if key.lower() == "trainer" else value.lower().endswith(user_config.SUFFIXES)
