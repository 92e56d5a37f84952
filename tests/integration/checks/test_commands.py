"""`samestep check`, and commands in scenarios and from Python, on small loops in plain PyTorch."""

import hashlib
import json
from pathlib import Path

import pytest

from support import large_model

GALLERY = Path(__file__).parents[3] / "examples" / "gallery"
TORCHRUN = ["torchrun", "--nproc-per-node", "{gpus}"]
OWN_BATCHES = """
import os, torch

torch.distributed.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 2).cuda())
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(rank)
for step in range(1, 9):
    loss = (model.module if os.environ["FAULT"] == "unwrapped" else model)(torch.randn(5, 6).cuda()).square().mean()
    if (os.environ["FAULT"], step, rank) == ("nan", 2, 1):
        loss = loss * torch.nan
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
SAVING = """
import pathlib, shutil, torch
from safetensors.torch import load_file, save_file

torch.distributed.init_process_group("nccl")
rank = torch.distributed.get_rank()
torch.cuda.set_device(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows = torch.arange(256.0).view(64, 4) / 256
sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
if rank == 0:
    shutil.rmtree("out/checkpoint-500")
for batch in torch.utils.data.DataLoader(rows, batch_size=4, sampler=sampler):
    model(batch.cuda()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        torch.save(optimizer.state_dict(), "out/optimizer.pt")
        save_file(model.state_dict(), "out/model.safetensors")
        assert load_file("out/model.safetensors").keys() == model.state_dict().keys()
        pathlib.Path("out/new.log").write_text("a step")
"""


def check_own_batches(cli, tmp_path, fault):
    (tmp_path / "own.py").write_text(OWN_BATCHES)
    return cli("check", "--gpus=2", "--checks=parity", "--", *TORCHRUN, "own.py", env={"FAULT": fault})


def test_a_loop_without_a_loader_is_compared(cli, tmp_path):
    done = check_own_batches(cli, tmp_path, "none")
    assert (done.status, "parity" in done.report["cases"][0]["checked"]) == (0, True), done.out


@pytest.mark.long
def test_the_faults_of_a_loop_without_a_loader_are_found(cli, tmp_path):
    done = check_own_batches(cli, tmp_path, "unwrapped")
    assert (done.status, "the ranks drift apart" in done.report["cases"][0]["findings"][0]["message"]) == (1, True)
    (finding,) = check_own_batches(cli, tmp_path, "nan").report["cases"][0]["findings"]
    assert (finding["message"], finding["step"], finding["rank"]) == ("the loss is NaN", 2, 1)


@pytest.mark.long
def test_a_script_that_needs_its_ranks_takes_a_reference(cli, tmp_path):
    needy = OWN_BATCHES.replace("model =", "scale = 1 / (torch.distributed.get_world_size() - 1)\nmodel =")
    (tmp_path / "own.py").write_text(needy)
    (tmp_path / "one.py").write_text(OWN_BATCHES)
    call, env = ["--", *TORCHRUN, "own.py"], {"FAULT": "none"}
    done = cli("check", "--gpus=2", *call, env=env)
    assert (done.status, "--reference" in done.report["cases"][0]["reason"]) == (3, True), done.out
    reference = "--reference=torchrun --nproc-per-node 1 one.py"
    assert cli("check", "--gpus=2", reference, *call, env=env).status == 0
    (tmp_path / "own.py").write_text(needy.replace("loss.backward", "(loss / 2).backward"))
    (finding,) = cli("check", "--gpus=2", reference, *call, env=env).report["cases"][0]["findings"]
    assert "each rank counts for 0.25 instead of 0.5" in finding["message"]


@pytest.mark.long
def test_a_rank_whose_helper_has_ended_is_waited_for(cli, tmp_path):
    slow_with_helper = (
        "if rank == 0:\n"
        "    import subprocess, sys, time\n"
        "    subprocess.run([sys.executable, '-c', ''])\n"
        "    optimizer.register_step_pre_hook(lambda *_: time.sleep(0.5))\n"
        "for step in"
    )
    (tmp_path / "own.py").write_text(OWN_BATCHES.replace("for step in", slow_with_helper))
    done = cli("check", "--gpus=2", "--steps=1", "--checks=placement", "--", *TORCHRUN, "own.py", env={"FAULT": "none"})
    assert (done.status, done.report["cases"][0]["status"]) == (0, "passed"), done.out


@pytest.mark.long
def test_real_files_where_a_script_saves_stay_as_they_are(cli, tmp_path):
    def contents():
        files = sorted(file for file in (tmp_path / "out").rglob("*") if file.is_file())
        return {file: (hashlib.sha256(file.read_bytes()).hexdigest(), file.stat().st_mtime_ns) for file in files}

    (tmp_path / "out/checkpoint-500").mkdir(parents=True)
    for name in ("optimizer.pt", "model.safetensors", "checkpoint-500/model.safetensors"):
        (tmp_path / "out" / name).write_text(f"a week of training, in {name}")
    (tmp_path / "saving.py").write_text(SAVING)
    before = contents()
    done = cli("check", "--gpus=2", "--steps=2", "--", *TORCHRUN, "saving.py")
    (case,) = done.report["cases"]
    assert (done.status, case["checked"][-2:]) == (0, ["files", "export"]), done.out
    assert len(case["curves"]["loss"]) == 2
    assert contents() == before
    assert any("sandbox" in sentence for sentence in case["changed"])
    assert "step 2 of 2" in done.out


@pytest.mark.long
def test_the_fixture_takes_a_command(samestep):
    result = samestep.run(command=[*TORCHRUN, str(GALLERY / "mistakes/gradients_summed.py")], gpus=2)
    (finding,) = result.findings
    assert (result.status, finding.check) == ("failed", "parity")
    assert "the world size" in finding.message


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (["torchrum", "train.py"], 2, "torchrum"),
        (["python", "-c", "import a_package_of_ours"], 3, "add --with a-package-of-ours"),
        (["python", "-c", "print('hello')"], 3, "ended without an optimizer step"),
        (["python", "-c", "open('data.jsonl')"], 3, "failed before it began to train"),
        (["python", "-c", "open('/no/such/rows')"], 3, "--map /no/such/rows=LOCAL"),
        (["torchrun", "--nproc-per-node=3", "idle.py"], 2, "starts 3 ranks on 2 GPU(s); give --gpus 3"),
        (["python", "-c", "import transformers as t; t.AutoConfig.from_pretrained('no/model')"], 3, "no/model"),
        pytest.param([*TORCHRUN, "parsing.py"], 3, "began to train: give --data", marks=pytest.mark.long),
    ],
    ids=["program", "package", "step", "file", "path", "ranks", "config", "arguments"],
)
def test_a_command_that_cannot_be_checked_gets_one_line_and_no_finding(cli, tmp_path, command, status, words):
    (tmp_path / "idle.py").write_text("import time; time.sleep(60)")
    (tmp_path / "parsing.py").write_text("raise SystemExit('give --data')")
    done = cli("check", "--gpus=2", "--", *command, env={"HF_HUB_OFFLINE": "1"})
    assert (done.status, words in done.out + done.err) == (status, True), done.out + done.err
    assert "Traceback" not in done.out + done.err
    assert not any(case["findings"] for case in (done.report or {"cases": []})["cases"])


@pytest.mark.parametrize(
    ("mishap", "words"),
    [
        ("os.kill(os.getpid(), 9)", "perhaps for want of memory"),
        pytest.param("raise OSError(28, os.strerror(28))", "No space left", marks=pytest.mark.long),
    ],
    ids=["killed", "full-disk"],
)
def test_a_reference_that_the_machine_fails_is_not_replaced_by_a_weaker_one(cli, tmp_path, mishap, words):
    training = SAVING[: SAVING.index("if rank == 0")] + (
        "for batch in torch.utils.data.DataLoader(rows, batch_size=4, sampler=sampler):\n"
        "    (model(batch.cuda()).square().mean() * torch.distributed.get_world_size()).backward()\n"
        "    optimizer.step()\n"
        "    optimizer.zero_grad()\n"
    )
    (tmp_path / "own.py").write_text(f"import os\nif os.environ['WORLD_SIZE'] == '1':\n    {mishap}\n{training}")
    done = cli("check", "--gpus=2", "--", *TORCHRUN, "own.py")
    assert (done.status, words in done.out + done.err) == (3, True)


def test_an_error_of_samesteps_own_is_no_finding_even_if_the_script_catches_it(cli, tmp_path):
    (tmp_path / "own.py").write_text(
        "import contextlib, torch\n"
        "from samestep.worker.observe.parts import Part\n"
        "Part.sketch = lambda part: 1 / 0\n"
        "model = torch.nn.Linear(2, 1).cuda()\n"
        "model(torch.ones(2).cuda()).backward()\n"
        "with contextlib.suppress(Exception):\n"
        "    torch.optim.SGD(model.parameters()).step()\n"
    )
    done = cli("check", "--gpus=1", "--", "python", "own.py")
    (case,) = done.report["cases"]
    assert (done.status, case["findings"], "samestep failed to" in case["reason"]) == (3, [], True)


@pytest.mark.long
def test_a_real_batch_of_long_rows_is_thinned_out(cli, tmp_path):
    large_model.write(tmp_path)
    config = large_model.CONFIG | {"vocab_size": 128_256}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    rows = (json.dumps({"text": " ".join(large_model.WORDS[n % 400 :] * 12)}) + "\n" for n in range(256))
    (tmp_path / "texts/train.jsonl").write_text("".join(rows))
    options = "--model_name_or_path model --dataset_name texts --output_dir out --max_length 4096 --num_processes 2"
    command = f"trl sft --accelerate_config multi_gpu --per_device_train_batch_size 4 {options}"
    done = cli("check", "--gpus=2", "--", *command.split(), env=large_model.OFFLINE)
    (case,) = done.report["cases"]
    assert (done.status, "exit" in case["reached"], case["seconds"] < 300) == (0, True, True), done.out
    assert any("thinned out" in sentence for sentence in case["changed"])
