"""Each planted fault is caught by the right check, in real multi-process runs."""

import pytest

from samestep.stacks.recipe import FALLBACKS

PPO_STACK = {"packages": list(FALLBACKS["ppo"].packages)}


def run_planted(samestep, function, **settings):
    result = samestep.run(trainer=f"faults/planted.py:{function}", **{"parallelism": "ddp", **settings})
    assert result.status == "failed", result.reason
    return result


def by_signature(result):
    return {finding.signature: finding for finding in result.findings}


def test_an_unused_cpu_buffer_is_found_by_the_audit(samestep):
    (finding,) = run_planted(samestep, "cpu_buffer").findings
    assert finding.check == "placement"
    assert "the reference model has its buffer forgotten on cpu" in finding.message


def test_a_cpu_buffer_stops_ddp_as_it_would_over_nccl(samestep):
    (finding,) = run_planted(samestep, "cpu_buffer_under_ddp").findings
    assert finding.check == "placement"


def test_a_cpu_operand_is_reported_with_its_line_and_model(samestep):
    (finding,) = run_planted(samestep, "cpu_operand").findings
    assert (finding.check, finding.step) == ("placement", 1)
    assert "faults/planted.py:" in finding.location
    assert "torch.ones(64)" in finding.source
    assert "in the policy model" in finding.message


def test_an_error_that_the_program_catches_is_no_finding(samestep):
    samestep.check(trainer="faults/planted.py:caught_error")


def test_a_doubled_gradient_fails_parity_in_the_first_step(samestep):
    findings = by_signature(run_planted(samestep, "doubled_gradient"))
    assert set(findings) == {"parity:gradient norm", "parity:update"}
    numbers = findings["parity:gradient norm"].numbers
    assert numbers["value"] == pytest.approx(2 * numbers["reference"], rel=1e-5)
    assert findings["parity:update"].step == 1
    assert "lm_head.weight" in findings["parity:update"].message


def test_unsynchronised_gradients_drive_the_ranks_apart(samestep):
    findings = by_signature(run_planted(samestep, "unsynchronised"))
    assert (findings["parity:ranks"].step, findings["parity:ranks"].rank) == (1, 1)
    assert {finding.check for finding in findings.values()} == {"parity"}


def test_a_nan_fails_parity_at_its_step(samestep):
    (finding,) = run_planted(samestep, "nan_in_second_step").findings
    assert (finding.signature, finding.step) == ("parity:not finite", 2)


def test_fsdp_that_became_ddp_fails_engagement_alone(samestep):
    (finding,) = run_planted(samestep, "fsdp_falls_back", parallelism="fsdp2").findings
    assert finding.check == "engagement"
    assert finding.message == "fsdp2 was asked for, but the model ran under ddp"


@pytest.mark.parametrize(
    ("function", "parallelism"),
    [("ppo_doubled_gradient", "ddp"), ("ppo_doubled_backward", "ddp"), ("ppo_doubled_backward", "zero2")],
)
def test_a_doubled_gradient_is_caught_in_ppo(samestep, function, parallelism):
    (finding,) = run_planted(samestep, function, parallelism=parallelism, stack=PPO_STACK).findings
    assert (finding.signature, finding.step) == ("parity:gradient", 1)
    assert finding.numbers["value"] == pytest.approx(2 * finding.numbers["reference"], rel=1e-4)


def test_unsynchronised_gradients_are_caught_in_ppo(samestep):
    findings = by_signature(run_planted(samestep, "ppo_unsynchronised", stack=PPO_STACK))
    assert set(findings) == {"parity:ranks", "parity:gradient"}
