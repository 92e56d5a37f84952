"""The fork server is only a short cut: the real launchers give the same numbers, to the last bit."""

import numpy
import pytest
import safetensors.numpy

from samestep.engine.engine import Engine
from samestep.engine.options import Options
from samestep.scenario.load import make_case

LAUNCHERS = ("accelerate", "torchrun", "deepspeed")
QUICK = [("accelerate", "dpo", "fsdp2"), ("torchrun", "sft", "ddp"), ("deepspeed", "dpo", "zero3")]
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
    with Engine(Options(launcher=launcher, use_stored=False)) as engine:
        real = engine.run(make_case(settings, tmp_path))
    assert real.status == "passed", (real.reason, real.findings)
    assert (real.logs / "launcher.log").exists()
    assert real.curves == warm.curves
    weights = [safetensors.numpy.load_file(result.logs / "rank-0.safetensors") for result in (warm, real)]
    assert weights[0]
    numpy.testing.assert_equal(*weights)
