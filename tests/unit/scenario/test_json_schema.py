"""The JSON Schema for editors agrees with the loader."""

import json
import subprocess
import sys

import jsonschema
import pytest

from samestep.scenario.document import read_document
from samestep.scenario.load import load_cases, shipped_folder
from samestep.scenario.schema import Expectation, ScenarioFile


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(subprocess.check_output([sys.executable, "-m", "samestep", "schema"]))
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_it_has_every_key(validator):
    assert set(validator.schema["properties"]) == set(ScenarioFile.model_fields)
    assert set(validator.schema["definitions"]["expectation"]["properties"]) == set(Expectation.model_fields)


def test_shipped_scenarios_are_valid(validator):
    files = {case.file for case in load_cases([str(shipped_folder())])}
    assert len(files) > 20
    assert [file.name for file in files if not validator.is_valid(read_document(file).data)] == []


@pytest.mark.parametrize(
    "scenario",
    [
        {"paralelism": "ddp"},
        {"matrix": {"parallelism": ["ddp", "fsdp3"]}},
        {"trainer": ["sft", "dpo"]},
        {"gpus": 0},
        {"include": [{"checks": ["placment"]}]},
        {"expect": [{"check": "parity"}]},
    ],
    ids=str,
)
def test_slips_are_invalid(validator, scenario):
    assert not validator.is_valid(scenario)
