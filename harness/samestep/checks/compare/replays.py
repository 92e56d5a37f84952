"""Making the further runs of a case: each replays the recorded weights and inputs in a plainer way."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from samestep.checks.basis import Against, kind_of_replay
from samestep.checks.compare.dealing import feeds_for, replicas_of, sample_shifts
from samestep.checks.compare.numbers import StepNumbers, numbers_of, steps_stored
from samestep.checks.compare.tensors import distance, shown_name, total_norm
from samestep.checks.run import Evidence, FinishedRun, NotApplicable
from samestep.errors import CannotRun, Misconfigured
from samestep.records.intent import Reference as ReferenceKind
from samestep.records.job import Job
from samestep.records.layout import Layout
from samestep.records.replay import Dealing, Replay
from samestep.records.script import Script


@dataclass(frozen=True)
class Reference:
    """A plainer replay that took the steps which it was meant to."""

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
        self._evidence, self._recorded, self._recording = evidence, evidence.run, evidence.run.recording
        self.replicas = replicas_of(evidence.run)
        self.everyone = list(range(len(self.replicas)))
        #: What the script has turned out to need in a replay.
        self._skips_assertions = self._sees_all_gpus = self._widens = False
        #: One process takes this many times the micro-batches of a rank, if the script keeps the step's batch.
        self._stretch = 1
        #: The values of `unsharded` with which one process never began to train.
        self._hopeless: set[bool] = set()

    def same_ranks(self, *, own_data: bool = False, collates: bool = False) -> Job:
        """The job that runs the command as it is, but without dropout, from the recorded weights."""
        ranks = range(0 if own_data else len(self._recorded.recordings))
        feeds = [feeds_for(self._recorded, Dealing([[rank]], [[0]]), rank) for rank in ranks]
        return self._job(replace(self._replay(), feeds=feeds, collates=collates))

    def repeating(self, subject: FinishedRun) -> Job:
        """The job that takes the subject's steps again."""
        return self.same_ranks() if subject is self._recorded else subject.job

    @property
    def declared_kind(self) -> ReferenceKind | None:
        """What the script has declared. A router is balanced over each micro-batch, so no full batch equals it."""
        kind, has_router = self._recording.intent.reference, any(step.router_loss for step in self._recording.steps)
        is_per_micro_batch = (kind == "full_batch" and has_router) or (kind == "same_ranks" and not self.replicas[1:])
        return "micro_batches" if is_per_micro_batch else kind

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
        plainest = Dealing(self.replicas, [self.everyone], is_merged)
        is_due = self.declared_kind in (None, "full_batch")
        with self._made_ahead(self._alone(plainest, unsharded) if is_due else None):
            return self._run(self.same_ranks(), f"running it again, {', '.join(self.plainer_by)}")

    def declared(self, subject: FinishedRun) -> Reference | None:
        """The run that the script says it equals."""
        if self.declared_kind == "same_ranks":
            return self._plain_ranks(subject)
        if self.declared_kind == "micro_batches":
            return self.micro_batches(subject)
        return self.in_one_process(subject, Dealing(self.replicas, [self.everyone], self._recording.accumulation > 1))

    def reordered(self, subject: FinishedRun, reference: Reference) -> Reference | None:
        """A reference again, with the rows that it joins in another order. That should change only its rounding."""
        replay = reference.run.job.replay
        if not replay or not replay.dealing or len(replay.dealing.turns[0]) < 2:
            return None
        turns = [turn[::-1] for turn in replay.dealing.turns]
        return self.in_one_process(subject, replace(replay.dealing, turns=turns))

    def in_one_process(self, subject: FinishedRun, dealing: Dealing) -> Reference | None:
        return self._reference(subject, dealing, bool(self._recording.framework), "replaying it in one process")

    def micro_batches(self, subject: FinishedRun) -> Reference | None:
        """One process that takes the micro-batches of all ranks, or of all of nn.DataParallel's GPUs, in turn."""
        if self._scattered_over == 1:
            return self.in_one_process(subject, Dealing(self.replicas, [[replica] for replica in self.everyone]))
        if self._recording.intent.rows and len(self._recording.intent.rows) % self._scattered_over:
            self.obstacles.append("the loss is a mean over each GPU's rows, and a short batch does not reach all alike")
            return None
        return self.in_one_process(subject, Dealing(self.replicas, [[0]] * self._scattered_over, is_scattered=True))

    def _plain_ranks(self, subject: FinishedRun) -> Reference | None:
        """Plain DDP with the mean of the ranks' own gradients, which shows a wrong reduction in DDP itself too."""
        run: FinishedRun | None = subject
        if self._recording.is_sharded or self._recording.peers:
            firsts = [replica[0] for replica in self.replicas]
            feeds = [feeds_for(self._recorded, Dealing([[rank]], [[0]]), rank) for rank in firsts]
            replay = replace(self._replay(), feeds=feeds, ranks=firsts, unsharded=True)
            run = self._run(self._job(replay), "replaying it without sharding")
        if run is None:
            return None
        steps = numbers_of(run)
        if obstacle := why_not_same_weights(steps, numbers_of(subject), is_rounded=run.recording.uses_16_bits):
            self.obstacles.append(obstacle)
            return None
        return Reference(run, [_from_own_gradients(step) for step in steps])

    def window(self, steps: int) -> tuple[FinishedRun, FinishedRun] | None:
        """Two runs in one process from the first weights: one of that many steps, and one that takes them as one."""
        if steps > steps_stored(self._recorded):
            return None
        job, activity = self._alone(Dealing(self.replicas, [self.everyone]), True), "replaying steps that share samples"
        apart = self.varied(job, activity, steps=steps, holds_weights=True)
        whole = self.varied(job, activity, steps=1, accumulation=self._recording.accumulation * steps)
        return (apart, whole) if apart and whole else None

    @property
    def _scattered_over(self) -> int:
        engagement = self._recording.engagement
        return max(engagement.batch_devices, 1) if engagement and engagement.wrapper == "data_parallel" else 1

    def full_batch(self, subject: FinishedRun) -> Reference | None:
        """The plainest run that takes all of each step's rows."""
        everyone, activity = self.everyone, "replaying all ranks' rows in one process"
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

    def first_part(self, subject: FinishedRun) -> Reference | None:
        return self._part(subject, 0, bool(self._recording.framework))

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
        return self._run(replace(job, replay=replace(replay_of(job), **changes)), activity)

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
        if (
            recording.framework
            and recording.accumulation > 1
            and (not recording.samples or self.declared_kind == "full_batch")
        ):
            yield True, True
        if recording.framework:
            yield True, False
        if not recording.framework or (recording.is_sharded and recording.framework != "config"):
            yield False, False

    def _reference(self, subject: FinishedRun, dealing: Dealing, unsharded: bool, activity: str) -> Reference | None:
        if unsharded in self._hopeless or not (run := self._run(self._alone(dealing, unsharded), activity)):
            return None
        own, expected = numbers_of(run), numbers_of(subject)
        ranks = [self.replicas[replica] for replica in dict.fromkeys(r for turn in dealing.turns for r in turn)]
        passes = [len(step.ranks[0].micro_batches) for step in own]
        due = [1 if dealing.is_merged else len(step.ranks[ranks[0][0]].micro_batches) for step in expected]
        if passes != [len(dealing.turns) * count for count in due] and not self._recording.peers:
            if passes == [len(self.replicas) * count for count in due] and not dealing.is_merged:
                self._stretch = len(self.replicas)
                return None
            obstacle: str | None = f"its steps took {passes} micro-batches, where {due} were due"
        else:
            obstacle = why_not_same_weights(own, expected, is_rounded=run.recording.uses_16_bits)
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
            if set(step.ranks[0].rows) != {row for rank in ranks for row in wanted.ranks[rank].rows}:
                return f"its model was given other rows in step {step.number} than the ranks' were"
        return None

    def _run(self, job: Job, activity: str) -> FinishedRun | None:
        self._evidence.tell(activity)
        replay = replay_of(job)
        try:
            run = self._evidence.execute(job)
        except Misconfigured as error:
            if self._recording.framework == "config":
                raise NotApplicable(f"its reference was refused: {error}") from None
            self._hopeless.add(replay.unsharded)
            self.obstacles.append("the script starts several ranks however many GPUs there are")
            return None
        if run.outcome.unsupported:
            raise CannotRun(f"while {activity}: {run.outcome.unsupported}")
        if run.outcome.completed and steps_stored(run) == replay.steps:
            # A wrapper that one process does without may be what casts a 16-bit checkpoint to fp32.
            if run.recording.uses_16_bits and not (self._recording.uses_16_bits or replay.in_fp32):
                self._widens = True
                return self._run(self._job(replay), activity)
            return run
        failure = run.failure
        where = f" at {failure.location}" if failure and failure.location else ""
        obstacle = f"{failure.message}{where}" if failure else f"it ended after {steps_stored(run)} steps"
        if adapted := self._adapted(job, run):
            return self._run(adapted, activity)
        self.obstacles.append(f"{obstacle} (see {run.log})")
        if replay.dealing and not run.outcome.began_training and not replay.dealing.joins:
            self._hopeless.add(replay.unsharded)
        return None

    def _adapted(self, job: Job, failed: FinishedRun) -> Job | None:
        """A script may insist on its world size, its number of GPUs or its types, although it does not need them."""
        replay = replay_of(job)
        place = failed.failure.location or "" if failed.failure else ""
        is_assertion = failed.failure and failed.failure.error_type == "AssertionError"
        if (
            is_assertion
            and place.startswith("/")
            and not self._skips_assertions
            and self._recording.framework != "config"
        ):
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
        readers = len(self.replicas[0]) if recording.shares_batches_in_turn else 1
        lengths = {kind: length * turns * readers for kind, length in recording.lengths.items()}
        replay = replace(self._replay(), feeds=[feeds], collates=dealing.joins, dealing=dealing, lengths=lengths)
        if unsharded:
            merged = recording.accumulation if dealing.is_merged else 1
            divisor = 1 if recording.framework == "accelerator" else merged
            replay = replace(
                replay,
                framework=recording.framework,
                unsharded=True,
                accumulation=recording.accumulation // merged * turns,
                planned_steps=recording.planned_steps,
                batch_factor=len(dealing.turns[0]) * merged * (1 if dealing.is_scattered else self._scattered_over),
                lengths={kind: math.ceil(length / divisor) for kind, length in lengths.items()},
            )
        return self._job(replay)

    def _job(self, replay: Replay) -> Job:
        """The whole command runs again, since its ranks may need what a wrapper prepares for them."""
        job, words = self._recorded.job, self._evidence.settings.reference if replay.dealing else None
        replay = replace(replay, in_fp32=replay.in_fp32 or self._widens)
        if isinstance(job.workload, Script):  # samestep starts its ranks, and so can start fewer
            layout = job.layout.plain(len(replay.feeds)) if replay.unsharded else job.layout
            return replace(job, layout=layout, replay=replay)
        command = job.workload
        is_launched = bool(replay.dealing) and self._recording.is_launched and not words
        replay = replace(replay, first_rank_only=is_launched, sees_all_gpus=self._sees_all_gpus and is_launched)
        env = command.env | ({"PYTHONOPTIMIZE": "1"} if self._skips_assertions else {})
        # A replay may take all ranks' rows, or compute in fp32, so it is not held to the run's memory.
        layout = (
            Layout(job.layout.devices) if replay.dealing and not is_launched else replace(job.layout, gpu_memory=None)
        )
        return replace(job.with_workload(words=words or command.words, env=env), layout=layout, replay=replay)


def _from_own_gradients(step: StepNumbers) -> StepNumbers:
    is_clipped, mean = bool(distance(step.gradient, step.applied)), step.local or step.gradient
    return replace(step, gradient=mean, applied=step.applied if is_clipped else mean)


def replay_of(job: Job) -> Replay:
    assert job.replay
    return job.replay


def on_own_rows(evidence: Evidence) -> Job:
    """Return the job of one process that trains on rows of its own choosing, and so can go on after the first steps."""
    assert evidence.alone
    job = evidence.alone.job
    return replace(job, replay=replace(replay_of(job), feeds=[], lengths={}, batch_factor=1, in_fp32=False))


def describe(reference: FinishedRun) -> str:
    """Return what a message calls a reference."""
    return {
        Against.PLAIN_DDP: "the mean of the ranks' own gradients under DDP",
        Against.MICRO_BATCHES: "one process with the same micro-batches",
        Against.FULL_BATCH: "one process with each step's rows as one batch",
        Against.ONE_PROCESS: "one process",
    }[kind_of_replay(reference.job)]


def other_parameter(replay: Sequence[StepNumbers], recorded: Sequence[StepNumbers]) -> str | None:
    """Return the name of a parameter that one side trains, and the other lacks or has in another size."""
    for own, expected in zip(replay, recorded, strict=True):
        for name in sorted(expected.applied.keys() | own.applied.keys()):
            shapes = [side.weights[name].shape if name in side.weights else None for side in (own, expected)]
            if None in shapes or shapes[0] != shapes[1]:
                return shown_name(name)
    return None


def why_not_same_weights(replay: list[StepNumbers], recorded: list[StepNumbers], *, is_rounded: bool) -> str | None:
    """A replay proves nothing unless its weights really were the recorded ones."""
    if name := other_parameter(replay, recorded):
        return f"it trains other parameters than the ranks do, such as {name}"
    for own, expected in zip(replay, recorded, strict=True):
        trained = [{name: side.weights[name] for name in expected.applied} for side in (own, expected)]
        if distance(*trained) > (2.0**-7 if is_rounded else 1e-5) * total_norm(trained[1]):
            return "it could not be given the recorded weights"
    return None
