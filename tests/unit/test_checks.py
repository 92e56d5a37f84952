"""Each rule of each check, on made-up traces in which it holds and in which it fails."""

import dataclasses
import math

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.checks.registry import run_checks
from samestep.checks.run import Evidence
from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.records.layout import MODES
from samestep.records.trace import Placement
from samestep.scenario.vocabulary import DEFAULT_CHECKS
from support.runs import change_step, healthy, healthy_run_of


def findings_of(run, reference=None, checks=DEFAULT_CHECKS):
    evidence = Evidence(run, healthy_run_of)
    vars(evidence)["reference"] = reference or healthy()
    return run_checks(checks, evidence).findings


def signatures(run, **keys):
    return [finding.signature for finding in findings_of(run, **keys)]


@pytest.mark.parametrize("parallelism", MODES)
def test_healthy_runs_have_no_findings(parallelism):
    assert findings_of(healthy(parallelism=parallelism)) == []


@pytest.mark.parametrize(
    ("parallelism", "role", "kind", "device", "is_allowed"),
    [
        ("ddp", "value", "parameter", "cpu", False),
        ("ddp", "reward", "buffer", "cuda:0", False),
        ("ddp", "policy", "batch", "cuda:0", False),
        ("ddp", "policy", "loss", "cpu", False),
        ("zero2", "optimizer", "state", "cpu", False),
        ("zero2-offload", "optimizer", "state", "cpu", True),
        ("zero2-offload", "reference", "parameter", "cpu", False),
        ("zero3-offload", "reference", "parameter", "cpu", True),
        ("zero3-offload", "policy", "buffer", "cpu", False),
        ("fsdp2-offload", "reference", "parameter", "cuda:0", False),
        ("fsdp1", "policy", "parameter", "meta", False),
    ],
)
def test_placement(parallelism, role, kind, device, is_allowed):
    run = healthy(parallelism=parallelism)
    change_step(run, 1, 2, placements=[Placement(role, kind, device, 1, "w")])
    found = [(f.signature, f.rank, f.step) for f in findings_of(run)]
    assert found == ([] if is_allowed else [(f"placement:{role} {kind}", 1, 2)])


@pytest.mark.parametrize(
    ("keys", "seen", "kind"),
    [
        ({"parallelism": "ddp"}, {"world_size": 1}, "world size"),
        ({"parallelism": "ddp"}, {"backend": "gloo"}, "backend"),
        ({"parallelism": "zero3"}, {"wrapper": "zero2"}, "wrapper"),
        ({"parallelism": "device_map"}, {"wrapper": "data_parallel"}, "wrapper"),
        ({"parallelism": "zero3"}, {"resident_elements": 100}, "parameters shards"),
        ({"parallelism": "zero1"}, {"stepped_elements": 100}, "optimizer shards"),
        ({"quantization": "nf4"}, {"quantized_layers": {}}, "quantization"),
        ({"quantization": "nf4"}, {"quantized_layers": {"fp4": 14}}, "quantization"),
        ({"adapter": "lora"}, {"adapter_layers": 0}, "adapter"),
        ({"adapter": "dora"}, {"adapter_layers": 14}, "adapter"),
        ({"attention": "eager"}, {"attention": "sdpa"}, "attention"),
        ({"parallelism": "hsdp"}, {"least_copies": 1}, "replicas"),
        ({"parallelism": "fsdp2-tp"}, {"tensor_shards": 1}, "tensor shards"),
        ({"parallelism": "dp"}, {"batch_devices": 1}, "scatter"),
        ({"precision": "bf16"}, {}, "precision"),
        ({}, {"compute_dtypes": ["bfloat16", "float32"]}, "precision"),
    ],
)
def test_engagement(keys, seen, kind):
    run = healthy(**keys)
    run.traces[-1].engagement = dataclasses.replace(run.traces[-1].engagement, **seen)
    assert signatures(run) == [f"engagement:{kind}"]


@pytest.mark.parametrize(("parallelism", "kind"), [("zero2-offload", "offload"), ("device_map", "device map")])
def test_engagement_of_offload_and_device_map(parallelism, kind):
    run = healthy(parallelism=parallelism)
    change_step(run, 0, 1, placements=healthy().traces[0].steps[0].placements)
    assert signatures(run) == [f"engagement:{kind}"]


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"loss": 4.001}, "loss"),
        ({"gradient_squares": 4.51}, "gradient norm"),
        ({"loss": math.nan}, "not finite"),
        ({"gradient_squares": math.inf}, "not finite"),
        ({"loss": None}, "no loss"),
        ({"rows": ["other"] * 8, "loss": 5.0}, "data"),
    ],
)
def test_parity_of_a_step(changes, kind):
    run = healthy(parallelism="ddp")
    change_step(run, 1, 2, **changes)
    assert [(f.signature, f.step) for f in findings_of(run)] == [(f"parity:{kind}", 2)]


def test_parity_names_the_first_step_and_parameter_with_values_and_bound():
    run = healthy(parallelism="ddp")
    for tensors in run.stored_tensors:
        tensors["weights/1/b"] += 0.001
    (finding,) = findings_of(run)
    assert finding.step == 1
    assert finding.message == (
        "the update of b has norm 2.002, against 2 in one process; they differ by 0.002 and the bound is 0.0002"
    )


def test_ranks_must_agree_to_the_last_bit():
    run = healthy(parallelism="ddp")
    run.stored_tensors[1]["weights/2/a"][0] += 3e-7
    assert signatures(run) == ["parity:ranks"]


def test_a_missing_step_fails():
    run = healthy(parallelism="ddp")
    run.traces[1].steps.pop()
    assert signatures(run) == ["parity:steps"]


def test_a_model_that_never_moves_fails_even_against_itself():
    run = healthy()
    for tensor in run.stored_tensors[0].values():
        tensor[:] = 1
    assert signatures(run, reference=run) == ["parity:no movement"]


def test_other_starting_weights_and_other_parameters_are_named_as_such():
    run = healthy()
    run.stored_tensors[0]["weights/0/a"] += 1e-3
    assert signatures(run) == ["parity:starting value"]
    del run.stored_tensors[0]["weights/0/a"]
    assert signatures(run) == ["parity:trained parameters"]


@pytest.mark.parametrize(
    ("applied", "clip", "is_right"), [(2, None, True), (4, None, False), (0.5, 1, True), (2, 1, False)]
)
def test_the_applied_gradient_is_the_mean_of_the_local_ones(applied, clip, is_right):
    run = healthy(parallelism="ddp")
    for trace, tensors, local in zip(run.traces, run.stored_tensors, (1.0, 3.0), strict=True):
        trace.clip_norm = clip
        tensors.update({"local_gradient/1/a": numpy.full(4, local), "applied_gradient/1/a": numpy.full(4, applied)})
    assert signatures(run, reference=run) == ([] if is_right else ["parity:gradient"])


def test_a_broken_reference_fails_the_case_and_is_named():
    reference = dataclasses.replace(healthy(), outcome=Outcome(Finding("crash", "KeyError")))
    (finding,) = findings_of(healthy(parallelism="ddp"), reference)
    assert finding.message == "in the reference run (one process): KeyError"


def test_a_run_that_died_fails_whichever_checks_are_on():
    run = dataclasses.replace(healthy(), outcome=Outcome(Finding("placement", "mul")))
    assert [finding.check for finding in findings_of(run)] == ["placement"]
    assert [finding.check for finding in findings_of(run, checks=[])] == ["crash"]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("full_batch", ("single", 1, 16)), ("micro_batches", ("single", 1, 2)), ("same_ranks", ("ddp", 4, 2))],
)
def test_references_keep_the_global_batch(kind, expected):
    job = healthy(parallelism="zero2", gpus=4, grad_accum=2).job.reference(kind)
    assert (job.parallelism, job.ranks, job.micro_batch_size) == expected


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(), st.floats())
def test_losses_pass_only_if_finite_and_close(loss, expected):
    run, reference = healthy(), healthy()
    change_step(run, 0, 1, loss=loss)
    change_step(reference, 0, 1, loss=expected)
    is_close = math.isfinite(loss - expected) and abs(loss - expected) <= 1e-5 * max(1, abs(expected))
    assert (findings_of(run, reference) == []) == is_close
