"""What release 0.1.0 offered to code that runs inside a stack keeps working."""

import subprocess

from samestep.launch.environment import stack_environment

VIRTUAL = """
import torch
from samestep import virtual

assert not virtual.is_installed()
virtual.install(2, keep_going=False)
assert virtual.is_installed() and torch.cuda.device_count() == 2
try:
    torch.ones(2, device="cuda:1") + torch.ones(2, device="cuda:0")
except RuntimeError as error:
    print(virtual.finding_for(error).message)
virtual.set_device_count(3)
print(torch.cuda.device_count(), virtual.finding_for(KeyError()), type(virtual.recorded_findings()).__name__)
"""


def test_a_loop_can_make_every_released_call(samestep):
    settings = {"parallelism": "ddp", "adapter": "lora", "steps": 1, "params": {"own": 1}}
    result = samestep.check(trainer="documented_calls.py:loop", **settings)
    assert "parity" in result.checked
    assert set(result.modules[1]) == {"policy", "reference", "reward", "value"}


def test_a_built_in_trainer_takes_a_provided_model_and_the_fixture_keeps_its_fields(samestep):
    result = samestep.run(trainer="documented_calls.py:built_in", parallelism="ddp", steps=1)
    assert (result.case.id, result.status, result.findings) == ("built_in-ddp", "passed", [])
    assert (result.as_expected, result.misconfigured, result.cached) == (True, False, False)
    assert (result.reason, result.comparison, result.notes, result.devices) == (None, None, [], "virtual")
    assert result.versions.items() <= result.packages.items()
    assert len(result.curves.loss) == len(result.reference_curves.gradient_norm) == 1
    assert result.seconds > 0
    assert {"rank-0.log", "rank-1.log"} <= {file.name for file in result.logs.iterdir()}


def test_virtual_devices_install_from_python(default_stack):
    printed = subprocess.check_output(
        [default_stack.python, "-c", VIRTUAL], env=stack_environment(default_stack), text=True
    )
    assert printed.splitlines() == ["add got tensors on cuda:1 and cuda:0", "3 None list"]
