"""Making the further runs of a command: each replays the recorded weights and inputs in a plainer way."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from samestep.checks.commands.dealing import feeds_for, replicas_of, sample_shifts
from samestep.checks.commands.steps import StepNumbers, distance, numbers_of, recording_of, steps_stored, total_norm
from samestep.checks.run import Evidence, FinishedRun
from samestep.errors import CannotRun, Misconfigured
from samestep.progress import Progress
from samestep.records.job import Command, Job
from samestep.records.layout import Layout
from samestep.records.recording import Dealing, Replay


@dataclass(frozen=True)
class Reference:
    """A replay in one process that took the steps which it was meant to."""

    run: FinishedRun
    steps: list[StepNumbers]

    @property
    def replay(self) -> Replay:
        return replay_of(self.run.job)

    @property
    def is_merged(self) -> bool:
        return bool(self.replay.dealing and self.replay.dealing.is_merged)


class Replays:
    """Replays one recorded run in the ways that its checks ask for, and remembers why any of them failed."""

    def __init__(self, evidence: Evidence, *, in_fp32: bool) -> None:
        self.obstacles: list[str] = []
        self.in_fp32 = in_fp32
        self._evidence, self._recorded, self._recording = evidence, evidence.run, recording_of(evidence.run)
        self.replicas = replicas_of(evidence.run)
        #: What the script has turned out to need in a replay.
        self._skips_assertions = self._sees_all_gpus = self._widens = False
        #: One process takes this many times the micro-batches of a rank, if the script keeps the step's batch.
        self._stretch = 1
        #: The values of `unsharded` with which one process never began to train.
        self._hopeless: set[bool] = set()

    def same_ranks(self, *, own_data: bool = False, collates: bool = False) -> Job:
        """The job that runs the command as it is, but without dropout, from the recorded weights."""
        ranks = range(0 if own_data else len(self._recorded.traces))
        feeds = [feeds_for(self._recorded, Dealing([[rank]], [[0]]), rank) for rank in ranks]
        return self._job(replace(self._replay(), feeds=feeds, collates=collates))

    @property
    def plainer_by(self) -> list[str]:
        """How the run that is compared differs from the recorded one. With no difference, it is that one."""
        ways = {
            "in fp32": self.in_fp32,
            "without dropout": self._recording.uses_dropout,
            "without compression": self._recording.compresses,
            "with other samples on each rank": bool(sample_shifts(self._recorded)),
        }
        return [way for way, applies in ways.items() if applies]

    def subject(self) -> FinishedRun | None:
        """The run that is compared."""
        if not self.plainer_by:
            return self._recorded
        unsharded, is_merged = next(self._arrangements())
        plainest = Dealing(self.replicas, [list(range(len(self.replicas)))], is_merged)
        with self._made_ahead(self._alone(plainest, unsharded)):
            return self._run(self.same_ranks(), f"running the command again, {', '.join(self.plainer_by)}")

    def full_batch(self, subject: FinishedRun) -> Reference | None:
        """The plainest run that takes all of each step's rows."""
        everyone, activity = list(range(len(self.replicas))), "replaying all ranks' rows in one process"
        for unsharded, is_merged in self._arrangements():
            dealing = Dealing(self.replicas, [everyone], is_merged)
            if found := self._reference(subject, dealing, unsharded, activity):
                return found
            if is_merged or len(everyone) == 1:
                continue
            if self._stretch == 1 and not self._recording.passes:
                self._part(subject, 0, unsharded)  # batches that cannot be joined may still be taken in turn
            dealing = Dealing(self.replicas, [[replica] for replica in everyone])
            if self._stretch > 1 and (found := self._reference(subject, dealing, unsharded, activity)):
                return found
        return None

    def parts(self, subject: FinishedRun) -> list[Reference] | None:
        """For each replica, a run that takes just its micro-batches."""
        for unsharded in dict.fromkeys(unsharded for unsharded, _ in self._arrangements()):
            stretch = self._stretch
            with self._made_ahead(self._alone(self._only(1), unsharded) if self.replicas[1:] else None):
                first = self._part(subject, 0, unsharded)
            if first or (self._stretch != stretch and (first := self._part(subject, 0, unsharded))):
                others = (self._part(subject, replica, unsharded) for replica in range(1, len(self.replicas)))
                found = [first, *(part for part in itertools.takewhile(bool, others) if part)]
                if len(found) == len(self.replicas):
                    return found
        return None

    def _part(self, subject: FinishedRun, replica: int, unsharded: bool) -> Reference | None:
        activity = f"replaying the batches of rank {self.replicas[replica][0]}"
        return self._reference(subject, self._only(replica), unsharded, activity)

    def _only(self, replica: int) -> Dealing:
        return Dealing(self.replicas, [[replica]] * self._stretch)

    def first_micro_batch(self) -> FinishedRun | None:
        """A step on the first micro-batch alone, which shows its loss before any share of an accumulation is taken."""
        job = self._alone(Dealing(self.replicas, [[0]]), unsharded=True)
        return self.varied(job, "replaying one micro-batch", accumulation=1, steps=1)

    def control(self, full: Reference) -> FinishedRun | None:
        """The full batch with other random numbers and the ranks' rows in reverse, neither of which should matter."""
        dealing = full.replay.dealing
        assert dealing
        if not self._recording.samples:  # a group of samples may span ranks
            dealing = replace(dealing, turns=[turn[::-1] for turn in dealing.turns])
        job = self._alone(dealing, full.replay.unsharded)
        return self.varied(job, "replaying with other random numbers", reseeds=True)

    def varied(self, job: Job, activity: str, **changes: Any) -> FinishedRun | None:
        assert isinstance(job.workload, Command)
        replay = replace(replay_of(job), **changes)
        return self._run(replace(job, workload=replace(job.workload, replay=replay)), activity)

    @contextlib.contextmanager
    def _made_ahead(self, job: Job | None) -> Iterator[None]:
        """Make a run on an idle core, and leave it with the session. What goes wrong is met again when it is due."""

        def make() -> None:
            if job and job.layout.devices == "virtual" and replay_of(job).unsharded not in self._hopeless:
                with contextlib.suppress(Exception):
                    self._evidence.execute(job)

        (ahead := threading.Thread(target=make, daemon=True)).start()
        yield
        ahead.join()

    def _arrangements(self) -> Iterator[tuple[bool, bool]]:
        """Whether one process does without sharding, and without accumulation. A script may rely on either."""
        recording = self._recording
        # A trainer that samples may use one batch of samples for several micro-batches, or for several steps.
        if recording.framework and recording.accumulation > 1 and not recording.samples:
            yield True, True
        if recording.framework:
            yield True, False
        if not recording.framework or recording.is_sharded:
            yield False, False

    def _reference(self, subject: FinishedRun, dealing: Dealing, unsharded: bool, activity: str) -> Reference | None:
        if unsharded in self._hopeless or not (run := self._run(self._alone(dealing, unsharded), activity)):
            return None
        own, expected = numbers_of(run), numbers_of(subject)
        ranks = [self.replicas[replica] for replica in dict.fromkeys(r for turn in dealing.turns for r in turn)]
        passes = [len(step.facts[0].micro_batches) for step in own]
        due = [1 if dealing.is_merged else len(step.facts[ranks[0][0]].micro_batches) for step in expected]
        if passes != [len(dealing.turns) * count for count in due] and not self._recording.peers:
            if passes == [len(self.replicas) * count for count in due] and not dealing.is_merged:
                self._stretch = len(self.replicas)
                return None
            obstacle: str | None = f"its steps took {passes} micro-batches, where {due} were due"
        else:
            obstacle = why_not_same_weights(own, expected, is_rounded=recording_of(run).uses_16_bits)
            obstacle = obstacle or self._why_not_same_rows(own, expected, [each[0] for each in ranks])
        self.obstacles += [obstacle] if obstacle else []
        return None if obstacle else Reference(run, own)

    def _why_not_same_rows(
        self, own: list[StepNumbers], expected: list[StepNumbers], ranks: Sequence[int]
    ) -> str | None:
        """A loader's rows may be padded otherwise once they are joined, and peers see only their piece of a row."""
        if self._recording.passes or (self._recording.peers and self._recording.given):
            return None
        for step, wanted in zip(own, expected, strict=True):
            if set(step.facts[0].rows) != {row for rank in ranks for row in wanted.facts[rank].rows}:
                return f"its model was given other rows in step {step.number} than the ranks' were"
        return None

    def _run(self, job: Job, activity: str) -> FinishedRun | None:
        self._evidence.notify(Progress("running", activity))
        replay = replay_of(job)
        try:
            run = self._evidence.execute(job)
        except Misconfigured:
            self._hopeless.add(replay.unsharded)
            self.obstacles.append("the script starts several ranks however many GPUs there are")
            return None
        if run.outcome.unsupported:
            raise CannotRun(f"while {activity}: {run.outcome.unsupported}")
        if run.outcome.completed and steps_stored(run) == replay.steps:
            # A wrapper that one process does without may be what casts a 16-bit checkpoint to fp32.
            if recording_of(run).uses_16_bits and not (self._recording.uses_16_bits or replay.in_fp32):
                self._widens = True
                return self._run(self._job(replay), activity)
            return run
        failure = run.failure
        where = f" at {failure.location}" if failure and failure.location else ""
        obstacle = f"{failure.message}{where}" if failure else f"it ended after {steps_stored(run)} steps"
        if adapted := self._adapted(job, run):
            return self._run(adapted, activity)
        self.obstacles.append(f"{obstacle} (see {run.folder.launcher_log})")
        if replay.dealing and not run.outcome.began_training and not replay.dealing.joins:
            self._hopeless.add(replay.unsharded)
        return None

    def _adapted(self, job: Job, failed: FinishedRun) -> Job | None:
        """A script may insist on its world size, its number of GPUs or its types, although it does not need them."""
        replay = replay_of(job)
        place = failed.failure.location or "" if failed.failure else ""
        is_assertion = failed.failure and failed.failure.kind.startswith("AssertionError")
        if is_assertion and place.startswith("/") and not self._skips_assertions:
            self._skips_assertions = True
            self._evidence.changed.append(f"Replays skipped the script's assertions, of which one failed at {place}.")
        elif replay.first_rank_only and not failed.outcome.began_training and not self._sees_all_gpus:
            self._sees_all_gpus = True
        else:
            return None
        return self._job(replay)

    def _replay(self) -> Replay:
        source, steps = str(self._recorded.folder.recording), steps_stored(self._recorded)
        lengths, shifts = self._recording.lengths, sample_shifts(self._recorded)
        return Replay(source, steps, [], lengths=lengths, in_fp32=self.in_fp32, sample_shifts=shifts)

    def _alone(self, dealing: Dealing, unsharded: bool) -> Job:
        recording, feeds = self._recording, feeds_for(self._recorded, dealing)
        turns = len(dealing.turns)
        lengths = {kind: length * turns for kind, length in recording.lengths.items()}
        replay = replace(self._replay(), feeds=[feeds], collates=dealing.joins, dealing=dealing, lengths=lengths)
        if unsharded:
            merged = recording.accumulation if dealing.is_merged else 1
            divisor = merged if recording.framework == "trainer" else 1
            replay = replace(
                replay,
                framework=recording.framework,
                unsharded=True,
                accumulation=recording.accumulation // merged * turns,
                planned_steps=recording.planned_steps,
                batch_factor=len(dealing.turns[0]) * merged,
                lengths={kind: math.ceil(length / divisor) for kind, length in lengths.items()},
            )
        return self._job(replay)

    def _job(self, replay: Replay) -> Job:
        """The whole command runs again, since its ranks may need what a wrapper prepares for them."""
        job, words = self._recorded.job, self._evidence.settings.reference if replay.dealing else None
        command = job.workload
        assert isinstance(command, Command)
        is_launched = bool(replay.dealing) and self._recording.is_launched and not words
        replay = replace(replay, first_rank_only=is_launched, sees_all_gpus=self._sees_all_gpus and is_launched)
        replay = replace(replay, in_fp32=replay.in_fp32 or self._widens)
        env = command.env | ({"PYTHONOPTIMIZE": "1"} if self._skips_assertions else {})
        # A replay may take all ranks' rows, or compute in fp32, so it is not held to the run's memory.
        layout = (
            Layout(job.layout.devices) if replay.dealing and not is_launched else replace(job.layout, gpu_memory=None)
        )
        return replace(
            job, workload=replace(command, words=words or command.words, env=env, replay=replay), layout=layout
        )


def replay_of(job: Job) -> Replay:
    assert isinstance(job.workload, Command)
    assert job.workload.replay
    return job.workload.replay


def why_not_same_weights(replay: list[StepNumbers], recorded: list[StepNumbers], *, is_rounded: bool) -> str | None:
    """A replay proves nothing unless its weights really were the recorded ones."""
    for own, expected in zip(replay, recorded, strict=True):
        for name in sorted(expected.applied.keys() | own.applied.keys()):
            shapes = [side.weights[name].shape if name in side.weights else None for side in (own, expected)]
            if None in shapes or shapes[0] != shapes[1]:
                return f"it trains other parameters than the ranks do, such as {name.partition(':')[2]}"
        trained = [{name: side.weights[name] for name in expected.applied} for side in (own, expected)]
        if distance(*trained) > (2.0**-7 if is_rounded else 1e-5) * total_norm(trained[1]):
            return "it could not be given the recorded weights"
    return None
