"""Made-up runs, for testing checks without a stack."""

import dataclasses
from pathlib import Path

import numpy

from samestep.checks.run import FinishedRun
from samestep.engine.jobs import job_for
from samestep.engine.session import Session
from samestep.records.events import Outcome
from samestep.records.job import RunFolder
from samestep.records.trace import Engagement, Placement, Step, Trace, tensor_key
from samestep.records.usage import Level, RankUsage, Share, StepUsage, Timeline
from samestep.scenario.load import make_case
from samestep.stacks.provider import StackProvider
from samestep.stacks.stack import LIBRARIES, Stack

MIB = 1 << 20


def healthy(**keys):
    return healthy_run_of(job_for(make_case({"steps": 2, **keys}, Path()), "virtual"))


def healthy_run_of(job):
    mode, mesh = job.layout.mode, job.layout.mesh
    traces, tensors = [], []
    for rank in range(job.ranks):
        home = f"cuda:{rank}"
        placements = [
            Placement("policy", "parameter", "cpu" if mode.offloads_parameters else home, 2, "a"),
            Placement("optimizer", "gradient", "cpu" if mode.offloads_optimizer else home, 2, "a"),
            *([Placement("policy", "parameter", "cuda:1", 1, "b")] if mode.splits_layers else []),
        ]
        rows = [str(row) for row in range(rank // mesh.tensor, 16, job.ranks // mesh.tensor)]
        engagement = Engagement(
            job.ranks,
            "nccl" if mode.distributed else None,
            mode.wrapper,
            *(100, 100 // job.ranks if mode.shards_parameters else 100),
            *(100, 100 // job.ranks if mode.shards_optimizer else 100),
            quantized_layers={} if job.quantization == "none" else {job.quantization: 14},
            adapter_layers=14 * (job.adapter == "lora"),
            compute_dtypes=["float32"],
            tensor_shards=mesh.tensor,
            least_copies=mesh.replicate,
            batch_devices=job.layout.data_parallel_size // mesh.data_parallel_size,
        )
        steps = [Step(4.0, 9 / job.ranks, rows, placements) for _ in range(job.steps)]
        homes = ["cuda:0", "cuda:1"] if mode.splits_layers else [home]
        traces.append(Trace(rank, homes, steps=steps, engagement=engagement, usage=healthy_usage(job)))
        tensors.append(
            {tensor_key("weights", s, name): numpy.full(4, 1.0 + s) for s in range(job.steps + 1) for name in "ab"}
        )
    return FinishedRun(job, RunFolder(Path()), traces, tensors)


def healthy_usage(job):
    weights = Share("parameters", "model.py:5", "model.cuda()", "model.py:load", MIB, 2)
    hidden = Share("activations", "model.py:9", "layer(x)", "model.py:forward", 3 * MIB, 6)
    senders = [Share("all_reduce", "loop.py:7", "loss.backward()", "loop.py:train", MIB, 1)] * (job.ranks > 1)
    kept = Level(MIB, "optimizer", [weights])
    step = StepUsage(Level(4 * MIB, "forward", [hidden, weights]), kept, MIB * len(senders), len(senders), senders)
    timeline = Timeline(["forward", "backward"], {"parameters": [MIB, MIB], "activations": [3 * MIB, 0]})
    return RankUsage(Level(MIB, "loading", [weights]), [step] * job.steps, timeline)


def change_step(run, rank, step, **changes):
    steps = run.traces[rank].steps
    steps[step - 1] = dataclasses.replace(steps[step - 1], **changes)


def train_on_paper(monkeypatch, alter=lambda stack, run: None, changed=()):
    """Sessions get made-up stacks and healthy runs. `alter` may plant a fault in a run."""

    def for_trainer(provider, trainer, choice, needs=(), *, cuda=False):
        packages = dict.fromkeys((*LIBRARIES, "python"), "1.0") | dict(pin.split("==") for pin in choice.packages)
        return Stack(python=Path(*choice.packages), description="a made-up stack", packages=packages, folders={}), None

    def execute(session, stack, job, timeout):
        run = dataclasses.replace(
            healthy_run_of(job), folder=RunFolder(stack.python), outcome=Outcome(changed=list(changed))
        )
        alter(stack, run)
        return run

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(StackProvider, "for_trainer", for_trainer)
    monkeypatch.setattr(Session, "execute", execute)
