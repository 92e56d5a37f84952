"""Each planted fault is caught by the right check, in real multi-process runs. faults/planted.yaml has more."""

import pytest

from samestep.engine.options import Options
from samestep.engine.session import Session
from samestep.scenario.load import make_case
from samestep.stacks.recipe import FALLBACKS

PPO_STACK = {"packages": list(FALLBACKS["ppo"].packages)}
#: Clipping scales a gradient that is wrong by a factor to the right size, so the update would agree.
UNCLIPPED = {"max_grad_norm": 0}
OVERCOUNTING = """
import sys
if "samestep.worker.server" in sys.orig_argv:
    import torch.nn.functional as F
    stock = F.cross_entropy
    F.cross_entropy = lambda *args, **kwargs: stock(*args, **kwargs) * 0.99
"""


def run_planted(samestep, function, **settings):
    result = samestep.run(trainer=f"../faults/planted.py:{function}", **{"parallelism": "ddp", **settings})
    assert result.status == "failed", result.reason
    return result


def by_signature(result):
    return {finding.signature: finding for finding in result.findings}


def test_a_cpu_buffer_stops_ddp_as_it_would_over_nccl(samestep):
    (finding,) = run_planted(samestep, "cpu_buffer_under_ddp").findings
    assert finding.check == "placement"


def test_a_cpu_operand_is_reported_with_its_line_and_model(samestep):
    (finding,) = run_planted(samestep, "cpu_operand").findings
    assert (finding.check, finding.step) == ("placement", 1)
    assert "faults/planted.py:" in finding.location
    assert "torch.ones(64)" in finding.source
    assert "in the policy model" in finding.message


def test_a_late_crash_fails_a_case_whose_only_check_it_keeps_from_applying(samestep):
    (finding,) = run_planted(samestep, "crashes_as_it_saves", parallelism="single", checks=["export"], steps=1).findings
    assert finding.check == "export"
    assert "ZeroDivisionError" in finding.message


def test_an_error_that_the_program_catches_is_no_finding(samestep):
    samestep.check(trainer="../faults/planted.py:caught_error")


def test_a_doubled_gradient_fails_parity_in_the_first_step(samestep):
    findings = by_signature(run_planted(samestep, "doubled_gradient", trainer_args=UNCLIPPED))
    assert set(findings) == {"parity:gradient norm"}
    numbers = findings["parity:gradient norm"].numbers
    assert numbers["value"] == pytest.approx(2 * numbers["reference"], rel=1e-5)
    assert findings["parity:gradient norm"].step == 1


def test_sound_runs_pass_the_checks_on_request(samestep):
    result = samestep.check(trainer="dpo", parallelism="fsdp2", adapter="lora", checks=["oracle", "resume", "export"])
    assert result.notes == []


def test_the_oracle_catches_what_is_equally_wrong_in_every_mode(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(OVERCOUNTING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Session(Options(use_stored=False)) as session:
        settings = {"trainer": "causal_lm", "parallelism": "ddp", "steps": 1, "checks": ["parity", "oracle"]}
        result = session.run_case(make_case({**settings, "trainer_args": UNCLIPPED}, tmp_path))
    assert [finding.signature for finding in result.findings] == ["oracle:loss", "oracle:gradient norm"]


@pytest.mark.parametrize(
    ("function", "parallelism"),
    [("ppo_doubled_gradient", "ddp"), ("ppo_doubled_backward", "ddp"), ("ppo_doubled_backward", "zero2")],
)
@pytest.mark.long
def test_a_doubled_gradient_is_caught_in_ppo(samestep, function, parallelism):
    (finding,) = run_planted(samestep, function, parallelism=parallelism, stack=PPO_STACK).findings
    assert (finding.signature, finding.step) == ("parity:gradient norm", 1)
    assert finding.numbers["value"] == pytest.approx(2 * finding.numbers["reference"], rel=1e-4)


@pytest.mark.long
def test_unsynchronised_gradients_are_caught_in_ppo(samestep):
    findings = by_signature(run_planted(samestep, "ppo_unsynchronised", stack=PPO_STACK))
    assert set(findings) == {"parity:ranks"}


@pytest.mark.parametrize(
    ("function", "stage", "module", "source"),
    [
        ("one_layer_off_by_a_thousandth", "backward", "model.layers.1.mlp.down_proj", "gradient * factor"),
        ("nan_in_second_step", "forward", "model", 'float("nan")'),
    ],
)
def test_a_silent_fault_gets_its_stage_and_its_line(samestep, function, stage, module, source):
    finding = run_planted(samestep, function).findings[0]
    assert (finding.side, finding.stage, finding.module) == ("run", stage, module)
    assert source in finding.source
