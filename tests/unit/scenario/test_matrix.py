"""Expanding matrices, naming and selecting cases, and judging them against expectations."""

import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.engine.expectations import judge
from samestep.errors import UsageError
from samestep.records.finding import Finding
from samestep.scenario.matrix import expand
from samestep.scenario.schema import ScenarioFile
from samestep.scenario.selection import select


def cases_of(**keys):
    return expand(ScenarioFile.model_validate(keys), Path("s.yaml"))


def ids_of(**keys):
    return [case.id for case in cases_of(**keys)]


def test_exclude_removes_and_include_adds():
    assert ids_of(
        matrix={"trainer": ["sft", "dpo"], "parallelism": ["ddp", "zero3"]},
        exclude=[{"trainer": "dpo", "parallelism": ["zero3", "fsdp1"]}],
        include=[{"trainer": "ppo", "parallelism": "ddp", "gpus": 4}],
        grad_accum=2,
    ) == ["sft-ddp-accum2", "sft-zero3-accum2", "dpo-ddp-accum2", "ppo-ddp-gpus4-accum2"]


def test_implications_merge_cases_that_are_the_same():
    cases = cases_of(matrix={"adapter": ["none", "lora"], "quantization": ["none", "nf4"], "gpus": [2, 4]})
    assert sorted(case.id for case in cases) == ["sft-single", "sft-single-lora", "sft-single-nf4"]
    assert all(case.settings.adapter == "lora" for case in cases if case.settings.quantization == "nf4")
    assert {case.settings.gpus for case in cases} == {1}


def test_long_settings_enter_the_id_only_when_they_vary():
    assert ids_of(stack={"packages": ["trl==0.16.0"]}, steps=2) == ["sft-single"]
    stacks = [{"packages": ["trl==0.15.2"]}, {"packages": ["trl==0.16.0"]}]
    assert ids_of(matrix={"stack": stacks}) == ["sft-single-trl0.15.2", "sft-single-trl0.16.0"]


def test_cases_whose_labels_collide_stay_apart():
    assert len(set(ids_of(matrix={"trainer_args": [{"run_name": "a b"}, {"run_name": "a/b"}]}))) == 2


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"parallelism": "fsdp2", "gpus": 1}, "needs at least 2 GPUs"),
        ({"parallelism": "device_map", "gpus": 1}, "needs at least 2 GPUs"),
        ({"parallelism": "ddp", "gpus": 3}, "set batch_size to a multiple of 3"),
    ],
)
def test_impossible_cases_say_why(keys, words):
    assert words in cases_of(**keys)[0].settings.why_impossible()


AXES = {
    "trainer": ["sft", "dpo", "ppo"],
    "parallelism": ["ddp", "fsdp2", "zero2", "zero2-offload"],
    "precision": ["fp32", "bf16"],
    "grad_accum": [1, 2, 4],
    "seed": [0, 1],
}
MATRICES = st.fixed_dictionaries({k: st.lists(st.sampled_from(v), min_size=1, unique=True) for k, v in AXES.items()})
EXCLUSIONS = st.lists(st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in AXES.items()}).filter(bool))


@settings(derandomize=True, deadline=None, database=None)
@given(MATRICES, EXCLUSIONS)
def test_expansion_is_the_product_less_the_exclusions(matrix, exclusions):
    points = [dict(zip(matrix, values, strict=True)) for values in itertools.product(*matrix.values())]
    expected = [point for point in points if not any(gone.items() <= point.items() for gone in exclusions)]
    cases = cases_of(matrix=matrix, exclude=exclusions)
    found = [{name: getattr(case.settings, name) for name in AXES} for case in cases]
    assert sorted(json.dumps(p, sort_keys=True) for p in found) == sorted(
        json.dumps(p, sort_keys=True) for p in expected
    )
    assert len({case.id for case in cases}) == len(cases)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("dpo-ddp", ["dpo-ddp"]),
        ("DPO and not ddp", ["dpo-zero2"]),
        ("sft and ddp or dpo and zero", ["sft-ddp", "dpo-zero2"]),
        ("not (sft or zero2)", ["dpo-ddp"]),
    ],
)
def test_selection(expression, expected):
    cases = cases_of(matrix={"trainer": ["sft", "dpo"], "parallelism": ["ddp", "zero2"]})
    assert [case.id for case in select(cases, expression)] == expected


@pytest.mark.parametrize("expression", ["sft and", "(sft", "sft dpo", "nothing"])
def test_bad_selection(expression):
    with pytest.raises(UsageError, match="-k"):
        select(cases_of(), expression)


MISPLACED = Finding("placement", "embedding in the reference model")
DRIFT = Finding("parity", "the loss")


@pytest.mark.parametrize(
    ("trainer", "trl", "findings", "status"),
    [
        ("dpo", "0.15.2", [MISPLACED], "xfailed"),
        ("dpo", "0.15.2", [], "xpassed"),
        ("dpo", "0.15.2", [DRIFT], "failed"),
        ("dpo", "0.15.2", [MISPLACED, DRIFT], "failed"),
        ("dpo", "0.15.2", [Finding("placement", "another tensor")], "failed"),
        ("dpo", "0.16.0", [], "passed"),
        ("dpo", "0.16.0", [MISPLACED], "failed"),
        ("sft", "0.15.2", [MISPLACED], "failed"),
    ],
)
def test_expectations_are_strict(trainer, trl, findings, status):
    expectation = {
        "check": "placement",
        "match": "reference model",
        "when": {"trainer": "dpo"},
        "versions": "trl<0.16",
        "reason": "left on the CPU",
    }
    (case,) = cases_of(trainer=trainer, expect=[expectation])
    assert judge(findings, case.expectations, {"trl": trl})[0] == status


def pairs_of(cases):
    values = [[(name, getattr(case.settings, name)) for name in AXES] for case in cases]
    return {pair for point in values for pair in itertools.combinations(point, 2)}


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(MATRICES, EXCLUSIONS)
def test_pairwise_covers_every_pair_that_can_run_and_is_stable(matrix, exclusions):
    keys = {"matrix": matrix, "exclude": exclusions, "batch_size": 4}  # too small for an accumulation of 4
    possible = [case for case in cases_of(**keys) if not case.settings.why_impossible()]
    covering = cases_of(**keys, coverage="pairwise")
    assert pairs_of(covering) == pairs_of(possible)
    assert {case.id for case in covering} <= {case.id for case in cases_of(**keys, coverage="pairwise")}
    assert not any(case.settings.why_impossible() for case in covering)


def test_pairwise_cuts_a_large_matrix():
    assert len(cases_of(matrix=AXES, coverage="pairwise")) < len(cases_of(matrix=AXES)) / 8
