"""Usage in real runs: bytes that can be worked out by hand, and planted growth between two stacks."""

import functools
import json
from pathlib import Path

import pytest

from samestep.checks.measuring import at_full_size, measure, usages
from samestep.checks.usage import Usage
from samestep.engine.options import Options
from samestep.engine.session import Session
from samestep.scenario.load import make_case
from support import large_model

#: The tiny Llama: embeddings and head, and two layers of attention, MLP and norms, and the last norm.
PARAMETER_BYTES = 4 * (2 * 128 * 64 + 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128 + 2 * 64) + 64)
LEAKING = """
kept = []

def leak(run):
    trainer = run.build("causal_lm")
    trainer.model.lm_head.register_forward_hook(lambda layer, inputs, logits: kept.append(logits.detach() * 2))
    return trainer
"""
LOOP = """
import contextlib, os, torch, helper

torch.distributed.init_process_group("nccl")
torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(helper.load(torch.nn.Linear(256, 256, bias=False)))
optimizer = torch.optim.Adam(model.parameters())
rows = torch.randn(256, 256)
sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
for index, batch in enumerate(torch.utils.data.DataLoader(rows, batch_size=4, sampler=sampler), 1):
    with model.no_sync() if index % 2 and helper.SKIPS_SYNC else contextlib.nullcontext():
        model(batch.cuda()).square().mean().backward()
    if index % 2 == 0:
        optimizer.step()
        optimizer.zero_grad()
"""
LONG_ROWS = """
import datasets, trl

rows = datasets.Dataset.from_dict({"input_ids": [[5 + row] * 32768 for row in range(16)]})
settings = trl.SFTConfig("out", per_device_train_batch_size=1, max_length=None, gradient_checkpointing=True)
trl.SFTTrainer("model", settings, train_dataset=rows).train()
"""
LEAN = "SKIPS_SYNC = True\ndef load(model):\n    return model.cuda()\n"
WASTEFUL = """
import torch
SKIPS_SYNC = False
def load(model):
    staging = torch.empty(1 << 20, device="cuda")
    return model.cuda()
"""


def test_ddp_holds_and_sends_the_bytes_of_its_parameters(samestep):
    result = samestep.run(trainer="causal_lm", parallelism="ddp", grad_accum=2)
    assert result.status == "passed"
    for timeline, peak, sent in zip(
        *(getattr(result.usage, name) for name in ("timelines", "peak_bytes", "collective_bytes")), strict=True
    ):
        assert sent == pytest.approx(PARAMETER_BYTES, rel=0.01)
        for kind, copies in (("parameters", 1), ("optimizer state", 2), ("gradients", 2)):  # DDP's buckets are a copy
            assert max(timeline.bytes[kind]) == pytest.approx(copies * PARAMETER_BYTES, rel=0.02), kind
        assert max(timeline.bytes["activations"]) > PARAMETER_BYTES
        assert max(map(sum, zip(*timeline.bytes.values(), strict=True))) <= peak
        assert {"forward", "backward", "optimizer"} == set(timeline.phases)


def test_the_weights_that_the_observer_reads_do_not_count(samestep):
    usage = samestep.run(trainer="causal_lm", parallelism="fsdp1", checks=["placement"]).usage
    # Each unit is gathered for forward and reduced once, and the layers are gathered again for backward.
    layers = PARAMETER_BYTES - 4 * (2 * 128 * 64 + 64)
    assert usage.collective_bytes == [pytest.approx(2 * PARAMETER_BYTES + layers, rel=0.01)] * 2
    assert min(usage.timelines[0].bytes["parameters"]) == pytest.approx(PARAMETER_BYTES / 2, rel=0.02)


def test_a_leak_is_found_at_its_line(samestep, tmp_path):
    (tmp_path / "own.py").write_text(LEAKING)
    assert samestep.run(trainer="causal_lm", checks=["memory"]).status == "passed"
    (finding,) = samestep.run(trainer=f"{tmp_path}/own.py:leak", checks=["memory"]).findings
    assert (finding.signature, finding.numbers) == ("memory:leak", {"bytes_per_step": 16 * 20 * 128 * 4})
    assert "kept.append" in finding.source


@pytest.mark.long
def test_a_measuring_run_leaves_out_what_takes_the_place_of_a_triton_kernel():
    with Session(Options(use_stored=False)) as session:
        case = make_case({"trainer": "sft"}, Path())
        target = session.target(case, session.options.stack)
        execute = functools.partial(session.execute, target.stack, timeout=300)
        job = target.job(case)
        (whole,), (measured,) = usages(execute(job)), usages(measure(execute, job))
    assert whole.uncounted_files == []
    assert "trl/kernels/chunked_logprob.py" in measured.uncounted_files
    assert measured.peak_bytes < whole.peak_bytes / 2


@pytest.mark.long
def test_one_stack_gives_the_same_bytes_ten_times_in_a_row():
    case, seen = make_case({"trainer": "sft", "parallelism": "fsdp2", "steps": 2}, Path()), []
    with Session(Options(use_stored=False)) as session:
        target = session.target(case, session.options.stack)
        execute = functools.partial(session.execute, target.stack, timeout=300)
        for attempt in range(10):
            job = target.job(case).with_workload(params={"attempt": attempt})  # a session makes each job only once
            seen.append((Usage.of(execute(job)), usages(measure(execute, at_full_size(job)))))
    assert seen[0][0].peak_bytes
    assert seen == [seen[0]] * 10


@pytest.mark.long
def test_a_command_that_loses_no_sync_and_stages_its_weights(cli, tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    for name, code in (("lean", LEAN), ("wasteful", WASTEFUL)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "helper.py").write_text(code)
        (tmp_path / name / "pyproject.toml").write_text('[project]\nname = "helper"\nversion = "1"\n')
    done = cli("compare", "--base=./lean", "--head=./wasteful", "--", "torchrun", "--nproc-per-node=2", "loop.py")
    (case,) = done.report["cases"]
    found = {finding["signature"]: finding for finding in case["findings"]}
    assert list(found) == ["memory:changed loading peak", "traffic:changed bytes"], json.dumps(case["findings"])
    loading, traffic = found.values()
    assert loading["source"].startswith("staging = ")
    assert traffic["numbers"] == {"value": 2 * 4 * 256**2, "expected": 4 * 256**2}
    assert traffic["source"].endswith(".backward()")


@pytest.mark.long
def test_a_spike_that_only_long_rows_show(cli, tmp_path):
    """The entropy that SFT began to log: https://github.com/huggingface/trl/pull/4013"""
    large_model.write(tmp_path)
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4, "vocab_size": 151936}
    (tmp_path / "model/config.json").write_text(
        json.dumps(large_model.CONFIG | sizes | {"max_position_embeddings": 32768})
    )
    (tmp_path / "train.py").write_text(LONG_ROWS)
    stacks = "--base=trl==0.21.0", "--head=trl==0.22.1"
    done = cli("compare", *stacks, "--gpus=1", "--checks=memory", "--", "python", "train.py", env=large_model.OFFLINE)
    print(done.out)
    (finding,) = done.report["cases"][0]["findings"]
    assert finding["signature"] == "memory:changed peak"
