"""Making the further runs of a command: each replays the recorded weights and rows in a plainer way."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace

from samestep.checks.commands.steps import StepNumbers, distance, numbers_of, recording_of, steps_taken, total_norm
from samestep.checks.run import Evidence, FinishedRun
from samestep.errors import CannotRun, Misconfigured
from samestep.progress import Progress
from samestep.records.job import Command, Job
from samestep.records.layout import Layout
from samestep.records.recording import Feed, Replay, batch_name


@dataclass(frozen=True)
class Arrangement:
    """How plain a reference is."""

    #: Otherwise the command keeps its ranks, and all of them get the same rows.
    alone: bool
    unsharded: bool = False
    #: A step's micro-batches come as one.
    merged: bool = False


@dataclass(frozen=True)
class Reference:
    """A replay that took the steps which it was meant to."""

    run: FinishedRun
    steps: list[StepNumbers]
    arrangement: Arrangement


class Replays:
    """Replays one recorded run in the ways that its parity check asks for, and remembers why any of them failed."""

    def __init__(self, evidence: Evidence, *, in_fp32: bool) -> None:
        self.obstacles: list[str] = []
        self._evidence = evidence
        self._recorded = evidence.run
        self._recording = recording_of(evidence.run)
        self.in_fp32 = in_fp32

    def same_ranks(self, *, own_data: bool = False, collates: bool = False) -> Job:
        """The job that runs the command as it is, but without dropout, from the recorded weights."""
        feeds = [] if own_data else [self._feeds([rank]) for rank in range(len(self._recorded.traces))]
        return self._job(replace(self._replay(feeds), collates=collates), alone=False)

    def plain_pass(self) -> FinishedRun | None:
        what = " and ".join(["in fp32"] * self.in_fp32 + ["without dropout"] * self._recording.uses_dropout)
        # The reference needs only the recording, and can use the core that is idle while a launcher starts.
        ahead = threading.Thread(target=self._make_plainest_reference, daemon=True)
        ahead.start()
        run = self._run(self.same_ranks(), f"running the command again, {what}")
        ahead.join()
        return run

    def _make_plainest_reference(self) -> None:
        """Leave the run with the session. Whatever goes wrong here is met again when the run is asked for."""
        if self._recording.is_launched and self._recorded.job.layout.devices == "virtual":
            arrangement, ranks = next(self.arrangements(alone=True)), list(range(len(self._recorded.traces)))
            feeds = self._feeds(ranks, self._recorded if arrangement.merged else None)
            with contextlib.suppress(Exception):
                self._evidence.execute(self._reference_job(feeds, arrangement, None))

    def arrangements(self, *, alone: bool) -> Iterator[Arrangement]:
        """Plainest first. A script's own code may rely on its accumulation or its engine, so each is tried in turn."""
        recording = self._recording
        if alone and recording.framework:
            if recording.accumulation > 1:
                yield Arrangement(alone, unsharded=True, merged=True)
            yield Arrangement(alone, unsharded=True)
        if not alone or not recording.framework or recording.is_sharded:
            yield Arrangement(alone)

    def full_batch(self, subject: FinishedRun, *, alone: bool) -> Reference | None:
        """The plainest run that takes the rows of all ranks at once."""
        ranks = list(range(len(subject.traces)))
        for arrangement in self.arrangements(alone=alone):
            feeds = self._feeds(ranks, subject if arrangement.merged else None)
            where = "one process" if alone else "every rank"
            if found := self._reference(subject, feeds, arrangement, None, f"replaying all ranks' rows in {where}"):
                return found
        return None

    def each_rank(self, subject: FinishedRun, *, alone: bool) -> list[Reference] | None:
        """For each rank, a run that takes just its micro-batches."""
        for arrangement in (each for each in self.arrangements(alone=alone) if not each.merged):
            references = (
                self._reference(
                    subject, self._feeds([rank]), arrangement, rank, f"replaying the batches of rank {rank}"
                )
                for rank in range(len(subject.traces))
            )
            found = [reference for reference in itertools.takewhile(bool, references) if reference]
            if len(found) == len(subject.traces):
                return found
        return None

    def _reference_job(self, feeds: list[Feed], arrangement: Arrangement, rank: int | None) -> Job:
        """`rank` is the one whose batches come as they were. With None, all ranks' rows are collated afresh."""
        recording, is_joined = self._recording, rank is None and (len(self._recorded.traces) > 1 or arrangement.merged)
        replay = replace(self._replay([feeds]), collates=is_joined)
        if arrangement.unsharded:
            divisor = recording.accumulation if arrangement.merged and recording.framework == "trainer" else 1
            replay = replace(
                replay,
                framework=recording.framework,
                unsharded=True,
                accumulation=1 if arrangement.merged else recording.accumulation,
                planned_steps=recording.planned_steps,
                lengths={kind: math.ceil(length / divisor) for kind, length in recording.lengths.items()},
            )
        return self._job(replay, alone=arrangement.alone)

    def _reference(
        self, subject: FinishedRun, feeds: list[Feed], arrangement: Arrangement, rank: int | None, activity: str
    ) -> Reference | None:
        run = self._run(self._reference_job(feeds, arrangement, rank), activity)
        if run is None:
            return None
        own, expected = numbers_of(run), numbers_of(subject)
        batches = [step.facts[rank or 0].batches for step in expected]
        if [step.facts[0].batches for step in own] != ([min(n, 1) for n in batches] if arrangement.merged else batches):
            self.obstacles.append("its steps did not take the batches that they were meant to")
        elif obstacle := why_not_same_weights(own, expected, is_rounded=recording_of(run).uses_16_bits):
            self.obstacles.append(obstacle)
        else:
            return Reference(run, own, arrangement)
        return None

    def _run(self, job: Job, activity: str) -> FinishedRun | None:
        self._evidence.notify(Progress("running", activity))
        try:
            run = self._evidence.execute(job)
        except Misconfigured:
            self.obstacles.append("the script starts several ranks however many GPUs there are")
            return None
        if run.outcome.unsupported:
            raise CannotRun(f"while {activity}: {run.outcome.unsupported}")
        if run.outcome.completed and steps_taken(run) == steps_taken(self._recorded):
            return run
        where = f" at {run.failure.location}" if run.failure and run.failure.location else ""
        stopped = f"it took {steps_taken(run)} steps"
        self.obstacles.append(
            f"{run.failure.message}{where} (see {run.folder.launcher_log})" if run.failure else stopped
        )
        return None

    def _replay(self, feeds: list[list[Feed]]) -> Replay:
        source, steps = str(self._recorded.folder.recording), steps_taken(self._recorded)
        return Replay(source, steps, feeds, lengths=self._recording.lengths, in_fp32=self.in_fp32)

    def _job(self, replay: Replay, *, alone: bool) -> Job:
        """The whole command runs again, since its ranks may need what a wrapper prepares for them."""
        job, is_launched = self._recorded.job, self._recording.is_launched
        assert isinstance(job.workload, Command)
        command = replace(job.workload, replay=replace(replay, first_rank_only=alone and is_launched))
        # A replay may take all ranks' rows, or compute in fp32, so it is not held to the run's memory.
        layout = Layout(job.layout.devices) if alone and not is_launched else replace(job.layout, gpu_memory=None)
        return replace(job, workload=command, layout=layout)

    def _feeds(self, ranks: list[int], windows: FinishedRun | None = None) -> list[Feed]:
        """Batch by batch, the batches of `ranks` together. With `windows`, all that this run took in a step are one."""
        feeds = []
        for position, first in enumerate(self._recording.passes):
            groups: dict[int, list[str]] = {}
            steps = recording_of(windows).passes[position:] if windows else []
            for rank in ranks:
                for own in recording_of(self._recorded, rank).passes[position : position + 1]:
                    for index in range(min(len(own.steps), len(steps[0].steps) if steps else len(own.steps))):
                        group = steps[0].steps[index] if steps else index
                        groups.setdefault(group, []).append(batch_name(rank, own.ordinal, index))
            feeds.append(Feed([groups[key] for key in sorted(groups)], first.exhausted, self._ordinals(position)))
        return feeds

    def _ordinals(self, position: int) -> list[int]:
        """One rank may iterate over other loaders than the rest, as to evaluate, so each counts for itself."""
        passes = (recording_of(self._recorded, rank).passes for rank in range(len(self._recorded.traces)))
        return [own[position].ordinal if position < len(own) else -1 for own in passes]


def why_not_same_weights(replay: list[StepNumbers], recorded: list[StepNumbers], *, is_rounded: bool) -> str | None:
    """A replay proves nothing unless its weights really were the recorded ones."""
    for own, expected in zip(replay, recorded, strict=True):
        for name in expected.applied.keys() | own.applied.keys():
            if (
                name not in own.weights
                or name not in expected.weights
                or own.weights[name].shape != expected.weights[name].shape
            ):
                return "it trains parameters of other names or shapes"
        trained = [{name: side.weights[name] for name in expected.applied} for side in (own, expected)]
        if distance(*trained) > (2.0**-7 if is_rounded else 1e-5) * total_norm(trained[1]):
            return "it could not be given the recorded weights"
    return None
