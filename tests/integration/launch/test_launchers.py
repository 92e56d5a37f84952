"""The fork server is only a short cut: the real launchers give the same numbers, to the last bit."""

import socket

import numpy
import pytest
import safetensors.numpy

from samestep.engine.options import Options
from samestep.engine.session import Session
from samestep.launch import real
from samestep.scenario.load import make_case

LAUNCHERS = ("accelerate", "torchrun", "deepspeed")
QUICK = [("accelerate", "causal_lm", "device_map")]
OTHERS = [
    pytest.param(launcher, *run, marks=pytest.mark.long)
    for launcher in LAUNCHERS
    for run in (("sft", "ddp"), ("dpo", "fsdp2"), ("dpo", "zero3"), ("ppo", "zero2"), ("causal_lm", "device_map"))
    if (launcher, *run) not in QUICK
]


@pytest.mark.parametrize(("launcher", "trainer", "parallelism"), QUICK + OTHERS)
def test_same_numbers_as_the_warm_launcher(samestep, tmp_path, launcher, trainer, parallelism):
    settings = {"trainer": trainer, "parallelism": parallelism, "grad_accum": 2, "checks": ["placement", "engagement"]}
    warm = samestep.check(**settings)
    with Session(Options(launcher=launcher, use_stored=False)) as session:
        launched = session.run_case(make_case(settings, tmp_path))
    assert launched.status == "passed", (launched.reason, launched.findings)
    assert (launched.logs / "launcher.log").exists()
    assert launched.curves == warm.curves
    weights = [safetensors.numpy.load_file(result.logs / "rank-0.safetensors") for result in (warm, launched)]
    assert weights[0]
    numpy.testing.assert_equal(*weights)


@pytest.mark.long
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_port_that_is_taken_before_the_launcher_binds_it_is_given_up(tmp_path, monkeypatch, launcher):
    case = make_case({"trainer": "causal_lm", "parallelism": "ddp", "steps": 1, "checks": ["engagement"]}, tmp_path)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        Session(Options(launcher=launcher, use_stored=False)) as session,
    ):
        ports = [real._free_port(), taken.getsockname()[1]]
        monkeypatch.setattr(real, "_free_port", ports.pop)
        result = session.run_case(case)
    assert result.status == "passed", (result.reason, result.findings)
    assert len(ports) == (launcher == "accelerate")  # which finds another port by itself
