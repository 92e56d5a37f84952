"""Each rule of `placement`, `engagement` and `parity`, on made-up recordings where it holds and fails."""

import dataclasses
import math

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.records.intent import Intent
from samestep.records.layout import MODES
from samestep.records.recording import Placement, tensor_key
from samestep.scenario.vocabulary import DEFAULT_CHECKS
from support.runs import A, B, change_step, healthy, scale, verdicts_of


def findings_of(run, alter=lambda other: None, checks=DEFAULT_CHECKS):
    return verdicts_of(checks, run, alter).findings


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
        ({"parallelism": "ddp"}, {"backend": "gloo"}, "backend"),
        ({"parallelism": "zero3"}, {"wrapper": "zero2"}, "wrapper"),
        ({"parallelism": "device_map"}, {"wrapper": "data_parallel"}, "wrapper"),
        ({"parallelism": "zero3"}, {"resident_elements": 100}, "parameters shards"),
        ({"parallelism": "zero1"}, {"stepped": {A: 100}}, "optimizer shards"),
        ({"quantization": "nf4"}, {"quantized_layers": {}}, "quantization"),
        ({"quantization": "nf4"}, {"quantized_layers": {"fp4": 14}}, "quantization"),
        ({"adapter": "lora"}, {"adapter_layers": 0}, "adapter"),
        ({"adapter": "dora"}, {"adapter_layers": 14}, "adapter"),
        ({"attention": "eager"}, {"attention": "sdpa"}, "attention"),
        ({"parallelism": "hsdp"}, {"stepped": {f"{A}own": 50}}, "replicas"),
        ({"parallelism": "fsdp2-tp"}, {"tensor_shards": 1}, "tensor shards"),
        ({"parallelism": "dp"}, {"batch_devices": 1}, "scatter"),
        ({"precision": "bf16"}, {}, "precision"),
        ({}, {"compute_dtypes": ["bfloat16", "float32"]}, "precision"),
    ],
)
def test_engagement(keys, seen, kind):
    run = healthy(**keys)
    run.recordings[-1].engagement = dataclasses.replace(run.recordings[-1].engagement, **seen)
    assert signatures(run, checks=["engagement"]) == [f"engagement:{kind}"]


@pytest.mark.parametrize(("parallelism", "kind"), [("zero2-offload", "offload"), ("device_map", "device map")])
def test_engagement_of_offload_and_device_map(parallelism, kind):
    run = healthy(parallelism=parallelism)
    change_step(run, 0, 1, placements=healthy().recording.steps[0].placements)
    assert signatures(run, checks=["engagement"]) == [f"engagement:{kind}"]


def as_a_command(run, **intent):
    for recording in run.recordings:
        recording.intent = Intent(**intent)
    return run


@pytest.mark.parametrize(("device", "expected"), [("cpu", []), ("cuda:0", ["placement:reference buffer"])])
def test_a_command_may_keep_tensors_on_the_cpu_but_not_on_another_ranks_gpu(device, expected):
    run = as_a_command(healthy(parallelism="ddp"))
    own = run.recordings[1].steps[0].placements
    change_step(run, 1, 1, placements=[*own, Placement("reference", "buffer", device, 1, "w")])
    assert signatures(run, checks=["placement"]) == expected


@pytest.mark.parametrize(("parallelism", "expected"), [("fsdp2", []), ("ddp", ["engagement:wrapper"])])
def test_a_command_is_held_to_the_sharding_that_its_launcher_asked_for(parallelism, expected):
    assert signatures(as_a_command(healthy(parallelism=parallelism), wrapper="fsdp"), checks=["engagement"]) == expected


def test_a_smaller_world_is_found():
    (run := healthy(parallelism="ddp")).recordings[1].world_size = 1
    assert signatures(run, checks=["engagement"]) == ["engagement:world size"]


@pytest.mark.parametrize(
    ("plant", "kind"),
    [
        (lambda run: change_step(run, 1, 2, loss=4.001), "loss"),
        (lambda run: scale(run, "applied_gradient", 2, 1.0001), "gradient norm"),
        (lambda run: scale(run, "applied_gradient", 2, numpy.array([1, -1, 1, 1]), [B]), "gradient"),
        (lambda run: scale(run, "update", 2, 1.001), "update"),
        (lambda run: change_step(run, 1, 2, loss=math.nan), "not finite"),
        (lambda run: scale(run, "applied_gradient", 2, math.inf), "not finite"),
    ],
)
def test_parity_of_a_step(plant, kind):
    plant(run := healthy(parallelism="ddp"))
    assert [(f.signature, f.step) for f in findings_of(run)] == [(f"parity:{kind}", 2)]


def test_parity_names_the_first_step_and_parameter_with_values_and_tolerance():
    scale(run := healthy(parallelism="ddp"), "update", 1, 1.001, [B])
    (finding,) = findings_of(run)
    assert finding.step == 1
    assert finding.message.endswith(
        "the update of b has norm 2.002, against 2 in one process; "
        "the tensors differ by 0.002 and the tolerance is 0.0002"
    )


def test_ranks_must_agree_to_the_last_bit():
    run = healthy(parallelism="ddp")
    run.stored_tensors[1][tensor_key("weights", 2, A)][0] += 3e-7
    assert signatures(run) == ["parity:ranks"]


@pytest.mark.parametrize("ranks", [[1], [0, 1]])
def test_a_missing_step_fails(ranks):
    run = healthy(parallelism="ddp")
    for rank in ranks:
        run.recordings[rank].steps.pop()
    assert signatures(run) == ["parity:steps"]


def test_a_model_that_never_moves_fails_without_a_reference():
    run = healthy()
    for step in (1, 2):
        scale(run, "update", step, 0)
    assert signatures(run) == ["parity:no movement"]


def test_weights_that_one_process_loads_otherwise_are_named():
    found = signatures(healthy(parallelism="zero3"), alter=lambda other: scale(other, "loaded", 0, 1.001, [A]))
    assert found == ["parity:starting value"]


@pytest.mark.parametrize("parallelism", ["ddp", "zero2"])
@pytest.mark.parametrize(("factors", "is_right"), [((0.5, 1.5), True), ((0.25, 0.75), False)])
def test_the_applied_gradient_is_the_mean_of_the_local_ones(parallelism, factors, is_right):
    def with_local_gradients(run):
        for recording, tensors, factor in zip(run.recordings, run.stored_tensors, factors, strict=False):
            recording.intent.reference = "same_ranks"
            for name in (A, B) if run.job.layout.parallelism == "ddp" else ():
                tensors[tensor_key("local_gradient", 1, name)] = (
                    tensors[tensor_key("applied_gradient", 1, name)] * factor
                )

    with_local_gradients(run := healthy(parallelism=parallelism))
    assert signatures(run, alter=with_local_gradients) == ([] if is_right else ["parity:gradient norm"])


def test_a_reference_that_fails_leaves_parity_unchecked_with_its_error():
    crash = Outcome(Finding("crash", "KeyError"))
    verdicts = verdicts_of(["parity"], healthy(parallelism="ddp"), lambda run: dataclasses.replace(run, outcome=crash))
    assert (verdicts.findings, "could not be made: KeyError" in str(verdicts.not_checked["parity"])) == ([], True)


def test_a_run_that_died_fails_whichever_checks_are_on():
    run = dataclasses.replace(healthy(), outcome=Outcome(Finding("placement", "mul")))
    assert [finding.check for finding in findings_of(run)] == ["placement"]
    assert [finding.check for finding in findings_of(run, checks=[])] == ["crash"]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("full_batch", ("single", 1, 16)), ("micro_batches", ("single", 1, 2)), ("same_ranks", ("ddp", 4, 2))],
)
def test_references_keep_the_global_batch(kind, expected):
    run, asked = healthy(parallelism="zero2", gpus=4, grad_accum=2), []
    run.intent.reference = kind
    assert findings_of(run, lambda other: asked.append(other.job.training)) == []
    assert [(job.parallelism, job.ranks, job.micro_batch_size, job.batch_size) for job in asked] == [(*expected, 16)]


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(3, 5))
def test_losses_pass_only_if_close(loss):
    change_step(run := healthy(grad_accum=2), 0, 1, loss=loss)
    assert (findings_of(run) == []) == (abs(loss - 4) <= 1e-5 * max(loss, 4))
