"""`--gpu-memory`, on `exec` and on `check`."""

import json

import pytest

from samestep.scenario.sizes import bytes_in

# Each of the eight layers takes 1 MiB.
FILLS_AND_MAPS = """\
import json, torch
from accelerate import infer_auto_device_map, init_empty_weights
with init_empty_weights():
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(8)))
places = [list(infer_auto_device_map(model).values())]
kept = torch.empty(3 << 20, dtype=torch.uint8, device="cuda:0")
places.append(list(infer_auto_device_map(model).values()))
torch.cuda.set_per_process_memory_fraction(0.5, 1)
errors = []
for device in ("cuda:0", "cuda:1"):
    try:
        torch.empty(4 << 20, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        errors.append(str(error))
print(json.dumps({"places": places, "errors": errors}))
torch.empty(7 << 20, dtype=torch.uint8, device="cuda:0")
"""

# A row's activation takes 1 MiB, and a step keeps a few such tensors alive.
TRAINS = """\
import torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.randn(16, 2), batch_size=4):
    model(batch.cuda()).repeat(1, 1 << 18).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("size", "count"), [("8GiB", 8 << 30), ("1.5 gib", 3 << 29), ("24GB", 24 * 10**9), ("512MiB", 1 << 29)]
)
def test_units(size, count):
    assert bytes_in(size) == count


@pytest.mark.parametrize("size", ["8", "8G", "-1GiB", "GiB", "", "1e3MB", "nanGB", "0GiB", "0.0001kB"])
def test_a_size_needs_a_positive_number_and_a_unit(size):
    with pytest.raises(ValueError, match=r"such as 8GiB|more than zero"):
        bytes_in(size)


@pytest.mark.parametrize("command", ["exec", "check"])
def test_a_wrong_size_is_a_wrong_call(cli, command):
    done = cli(command, "--gpus", 1, "--gpu-memory", "8", "--", "true")
    assert done.status == 2
    assert "--gpu-memory" in done.err and "such as 8GiB" in done.err


def test_real_gpus_cannot_be_given_a_size(cli):
    done = cli("exec", "--gpus", 1, "--gpu-memory", "8GiB", "--devices", "cuda", "--", "true")
    assert done.status == 3 and "only the memory of a virtual GPU can be chosen" in done.err


def test_the_size_steers_device_maps_and_runs_out(run_exec):
    done = run_exec("python", "fill.py", files={"fill.py": FILLS_AND_MAPS}, options=["--gpu-memory", "6.5MiB"])
    seen = json.loads(done.out)
    # accelerate keeps room for one offloaded layer on the first GPU.
    assert seen["places"] == [[0] * 5 + [1] * 3, [0] * 2 + [1] * 6]
    full, limited = seen["errors"]
    assert "GPU 0 has a total capacity of 6.50 MiB of which 3.50 MiB is free" in full
    assert "GPU 1" in limited and "3.25 MiB allowed" in limited
    assert (done.status, done.findings) == (1, [])
    assert "CUDA out of memory. Tried to allocate 7.00 MiB" in done.err.splitlines()[-1]


@pytest.mark.long
def test_check_reports_a_step_that_does_not_fit(cli, default_stack, tmp_path):
    (tmp_path / "train.py").write_text(TRAINS)
    done = cli(
        "check", "--gpus", 1, "--gpu-memory", "6MiB", "--python", default_stack.python, "--", "python", "train.py"
    )
    (finding,) = done.report["cases"][0]["findings"]
    assert (done.status, finding["check"]) == (1, "crash")
    assert "CUDA out of memory" in finding["message"] and finding["location"].endswith("train.py:6")
    assert "--gpu-memory 6MiB" in done.out
