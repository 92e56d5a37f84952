"""Made-up runs, for testing checks without a stack."""

import dataclasses
import functools
from pathlib import Path

import numpy

from samestep.checks.registry import run_checks
from samestep.checks.run import Evidence, FinishedRun
from samestep.checks.timeline import Timeline as RunTimeline
from samestep.engine import projects
from samestep.engine.jobs import job_for
from samestep.engine.session import Session
from samestep.recipes.support import intents
from samestep.records.events import Outcome
from samestep.records.job import RunFolder
from samestep.records.recording import Engagement, LoaderPass, MicroBatch, Placement, Recording, Step, tensor_key
from samestep.records.timeline import Entry
from samestep.records.usage import Level, RankUsage, Share, StepUsage, Timeline
from samestep.scenario.load import make_case
from samestep.stacks.provider import StackProvider
from samestep.stacks.stack import LIBRARIES, Stack

MIB = 1 << 20
#: The two parameters. Their gradient has a norm of 3, the loss is 4, and each step adds 1 to each element.
A, B = "Net#0:a@", "Net#0:b@"


def healthy(**keys):
    return healthy_run_of(job_for(make_case({"steps": 2, **keys}, Path()), "virtual"))


def healthy_run_of(job):
    steps = job.replay.steps if job.replay else job.steps
    recordings = [_recording(job, rank, steps) for rank in range(job.layout.world_size)]
    values = {("weights", step): 1.0 + step for step in range(steps + 1)} | {("loaded", 0): 1.0}
    values |= {
        (kind, n + 1): size for kind, size in (("applied_gradient", 3 / 8**0.5), ("update", 1.0)) for n in range(steps)
    }
    tensors = [
        {tensor_key(*key, name): numpy.full(4, value) for key, value in values.items() for name in (A, B)}
        for _ in recordings
    ]
    return FinishedRun(job, RunFolder(Path()), recordings, tensors, timeline=RunTimeline([]))


def _recording(job, rank, steps):
    training, layout, home = job.training, job.layout, f"cuda:{rank}"
    mode, mesh, ranks = layout.mode, layout.mesh, layout.world_size
    placements = [
        Placement("policy", "parameter", "cpu" if mode.offloads_parameters else home, 2, "a"),
        Placement("optimizer", "gradient", "cpu" if mode.offloads_optimizer else home, 2, "a"),
        *([Placement("policy", "parameter", "cuda:1", 1, "b")] if mode.splits_layers else []),
    ]
    rows = list(range(rank // mesh.tensor + 4, 20, ranks // mesh.tensor))
    shards = ranks // mesh.replicate
    engagement = Engagement(
        "nccl" if mode.distributed else None,
        mode.wrapper,
        {"Net#0:a": 100},
        100 // shards if mode.shards_parameters else 100,
        {f"{A}{rank % shards}": 100 // shards} if mode.shards_optimizer else {A: 100},
        quantized_layers={} if training.quantization == "none" else {training.quantization: 14},
        adapter_layers=14 if training.adapter == "lora" else 0,
        compute_dtypes=["float32"],
        tensor_shards=mesh.tensor,
        batch_devices=layout.data_parallel_size // mesh.data_parallel_size,
    )
    accumulation, group = training.grad_accum, mesh.tensor * mesh.context
    micro_batches = [MicroBatch(4.0 / accumulation, rows=rows)] * accumulation
    step = Step(accumulation, micro_batches, [0.1], placements=placements, tokens=[[row] for row in rows])
    recording = Recording(rank, ranks, steps=[step] * steps, engagement=engagement, usage=healthy_usage(job))
    intents.declare(training, recording, rank)
    recording.passes = [LoaderPass(0, [n + 1 for n in range(steps) for _ in range(accumulation)], False)]
    recording.gpus = ["0", "1"] if mode.splits_layers else [str(rank)]
    recording.peers = [other for other in range(ranks) if other // group == rank // group and group > 1]
    recording.stored_steps, recording.has_listed_epoch, recording.is_sharded = steps, True, mode.shards_optimizer
    recording.stream = list(range(100 * rank, 100 * rank + 16))
    return recording


def healthy_usage(job):
    weights = Share("parameters", "model.py:5", "model.cuda()", "model.py:load", MIB, 2)
    hidden = Share("activations", "model.py:9", "layer(x)", "model.py:forward", 3 * MIB, 6)
    senders = [Share("all_reduce", "loop.py:7", "loss.backward()", "loop.py:train", MIB, 1)] * (
        job.layout.world_size > 1
    )
    kept = Level(MIB, "optimizer", [weights])
    step = StepUsage(Level(4 * MIB, "forward", [hidden, weights]), kept, MIB * len(senders), len(senders), senders)
    timeline = Timeline(["forward", "backward"], {"parameters": [MIB, MIB], "activations": [3 * MIB, 0]})
    return RankUsage(Level(MIB, "loading", [weights]), [step] * job.steps, timeline)


def change_step(run, rank, step, **changes):
    steps = run.recordings[rank].steps
    changes = {"stated_loss" if name == "loss" else name: value for name, value in changes.items()}
    steps[step - 1] = dataclasses.replace(steps[step - 1], **changes)


def scale(run, kind, step, factor, names=(A, B), source=None):
    """Multiply tensors of every rank, or make them from those of the kind `source`."""
    for tensors in run.stored_tensors:
        tensors.update(
            {tensor_key(kind, step, n): tensors[tensor_key(source or kind, step, n)] * factor for n in names}
        )


def log(run, name, *values):
    for recording in run.recordings:
        entries = (Entry("logged", recording.rank, n, numbers={name: value}) for n, value in enumerate(values, 1))
        run.timeline.entries.extend(entries)


def verdicts_of(checks, run, alter=lambda other: None):
    """Every further run is a healthy one, which `alter` may change or replace."""

    @functools.cache
    def made(key):
        return alter(other := healthy_run_of(jobs[key])) or other

    def execute(job):
        jobs[repr(job)] = job
        return made(repr(job))

    jobs = {}
    return run_checks(checks, Evidence(run, execute, make_case({"checks": list(checks)}, Path()).settings))


def signatures(*arguments):
    return [finding.signature for finding in verdicts_of(*arguments).findings]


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
    monkeypatch.setattr(projects, "stack_for", lambda *given: (given[3], StackProvider().for_trainer("", given[3])[0]))
    monkeypatch.setattr(Session, "execute", execute)
