"""The observer of one process: its first steps are recorded or replayed, and the rest of its run is rehearsed."""

from __future__ import annotations

import collections
import copy
import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NoReturn

import safetensors.numpy

from samestep.records import changes, codec
from samestep.records.finding import Finding
from samestep.records.job import Job
from samestep.records.recording import Recording
from samestep.worker import failures
from samestep.worker.compat import vllm_clients
from samestep.worker.observe import epochs
from samestep.worker.observe.audit import module_devices
from samestep.worker.observe.generations import Generations
from samestep.worker.observe.inspector import Inspector
from samestep.worker.observe.meter import meter
from samestep.worker.observe.policy import Policy
from samestep.worker.observe.rewards import Rewards
from samestep.worker.observe.step_hooks import StepHooks
from samestep.worker.observe.steps import Steps
from samestep.worker.probe import Probe
from samestep.worker.refusals import own_work
from samestep.worker.rehearsal import sizes, snapshots
from samestep.worker.rehearsal.board import Board
from samestep.worker.rehearsal.conductor import Conductor
from samestep.worker.rehearsal.cuts import Cuts
from samestep.worker.rehearsal.evaluation import FirstEvaluation
from samestep.worker.rehearsal.files import Files
from samestep.worker.rehearsal.frameworks import Frameworks
from samestep.worker.replay import plain
from samestep.worker.replay.sides import Replaying, Storing
from samestep.worker.reporter import Reporter
from samestep.worker.shrink.token_rows import Thinning
from samestep.worker.vllm import transfer


class Observer:
    """Watches whatever this process trains, from the import of torch on.

    A process that never runs a backward pass, such as a launcher, is left to end by itself.
    """

    def __init__(self, job: Job, reporter: Reporter, *, is_launched: bool) -> None:
        #: Returns the files whose change makes a stored run stale.
        self.find_sources: Callable[[], dict[str, str]] = dict
        self._job, self._reporter, self._replay = job, reporter, job.replay
        self._rehearsal, self._compared_steps = job.rehearsal, job.steps or 0
        self._started_as = os.getpid()
        self._recording = recording = Recording(is_launched=is_launched, node=int(os.environ.get("GROUP_RANK") or 0))
        #: The recording as the compared steps left it. The hooks go on writing to their own.
        self._compared: Recording | None = None
        self._is_finished = self._stops_soon = False
        meter.start(recording.usage, is_measuring=job.is_measuring, is_hollow=job.is_hollow)
        replay, folder = job.replay, reporter.folder.recording
        self._side = (
            Replaying(replay) if replay else Storing(folder, is_compared=not (job.is_measuring or job.is_hollow))
        )
        self._steps = Steps(recording, self._side, replay, self._after_step)
        self._steps.on_forward = lambda: reporter.send("training")
        self._steps.on_batch = lambda: reporter.send("fetching")
        self._steps.install()
        StepHooks(self._steps, recording).install()
        self._follow_rollouts()
        failures.annotators.append(self._annotated)
        plain.watch_randomness(recording, without_dropout=replay is not None)
        plain.watch_reductions(recording, without_compression=replay is not None)
        if replay and replay.in_fp32:
            plain.compute_in_fp32()
        if job.inspection:
            Inspector(recording.inspection, lambda: len(recording.steps), job.inspection).install()
        self._conductor = self._rehearse()

    def make_probe(self) -> None:
        """Wait for the script to say that its training begins."""
        Probe.current = Probe(self._steps, self._recording)
        self._recording.rank = int(os.environ.get("RANK", 0))

    def _follow_rollouts(self) -> None:
        job, folder = self._job, self._reporter.folder
        transfer.meeting_place = folder.scratch
        vllm_clients.redirect(folder.scratch, _serve_in_thread, transfer.get_open_port)
        if job.is_hollow:
            return
        Generations.current = generations = Generations(job, folder.recording)
        policy = Policy(self._steps, self._recording, generations)
        if generations.is_storing:
            policy.install()
        Rewards(policy.log, varies_them=generations.has_made_up_models and not job.rehearsal.is_short).install()

    def _rehearse(self) -> Conductor | None:
        """Every run of a command is shrunk alike, so that all take the same first steps. Only some go on after them."""
        job, folder, steps, rehearsal = self._job, self._reporter.folder, self._steps, self._rehearsal
        board = Board(folder.recording, steps, is_first_stage=not folder.recording_of(0).exists())
        is_replay, resumption = self._replay and not rehearsal.has_errand, rehearsal.resumption
        cuts = Cuts(board, steps.loaders)
        checkpoint = resumption.checkpoint and str(snapshots.as_seen_here(resumption.checkpoint)) if resumption else ""
        self._frameworks = Frameworks(board, self._recording, self._compared_steps, checkpoint, self._stop_if_due)
        self._frameworks.install()
        if not rehearsal.is_short:
            self._frameworks.shrink(None if is_replay else cuts)
        if job.is_hollow:
            self._frameworks.hurry()
        elif not rehearsal.is_short:
            sizes.shrink_thresholds()
        if rehearsal.cuts:
            sizes.cut_datasets(lambda: board.write_once("cut"))
        if rehearsal.cuts and not job.is_hollow:
            steps.loaders.thinning, steps.loaders.on_thinned = (
                Thinning.for_shrunk_models,
                lambda: board.write_once("cut"),
            )
        if not rehearsal.has_errand and (is_replay or job.inspection or job.is_measuring or not rehearsal.goes_on):
            steps.passes.on_pass = lambda _: self._stop_if_due()
            return None
        source = Path(job.source or folder.recording)
        evaluation = FirstEvaluation(board, steps.models, source, rehearsal.evaluation)
        evaluation.is_over = bool(resumption) or job.is_hollow or rehearsal.to_its_end or not board.is_first_stage
        files = Files(board, [folder.path, source], folder.output)
        conductor = Conductor(board, cuts, files, evaluation, steps, self._recording, self._stop)
        conductor.install(rehearsal)
        if job.source or not board.is_first_stage:  # only the first run's first training is compared
            steps.passes.has_ended, steps.loaders.is_storing = True, False
        return conductor

    def before_exit(self, *, is_clean: bool) -> None:
        """A script that ends by itself has taken all the steps that it will."""
        if self._steps.pid != os.getpid():
            return
        if not self._steps.passes.has_ended and is_clean:
            self._end_compared_steps()
        self._finish(has_workers=False)
        if (self._rehearsal.has_errand or self._stops_soon) and is_clean:
            self._stop()

    def write_recording(self) -> None:
        """Write what is known so far, however the run has ended."""
        recording = self._compared or self._recording
        recording.modules = recording.modules or module_devices(self._steps.roles.models)
        recording.sources = self.find_sources()
        codec.write(self._reporter.folder.recording_of(recording.rank), recording)

    def _annotated(self, finding: Finding, frames: list[FrameType]) -> Finding:
        step = self._steps.updates + 1 if self._steps.passes.has_begun and not self._steps.passes.is_over else None
        return self._steps.roles.naming_the_model(dataclasses.replace(finding, step=step), frames)

    def _after_step(self, counts: collections.Counter[int]) -> None:
        steps = self._compared_steps
        if self._replay:
            is_last = counts.total() >= self._replay.steps
        else:
            # Every optimizer takes its steps, unless one of them steps far more rarely than the others.
            is_last = min(counts.values()) >= steps or max(counts.values()) >= 2 * steps
            self._tell(f"step {max(counts.values())} of {steps}")
        if is_last:
            self._end_compared_steps()

    def _tell(self, progress: str) -> None:
        if self._steps.rank == 0 and not self._rehearsal.is_short:
            self._reporter.send("progress", progress)

    def _end_compared_steps(self) -> None:
        self._save()
        if self._conductor:
            self._tell("going on to the end of the run")
            seconds, recording = self._conductor.go_on(cuts=self._rehearsal.cuts), self._recording
            self._reporter.send("compared", rank=recording.rank, world_size=recording.world_size, seconds=seconds)
            return
        if not self._replay:
            changes.note(f"The run was stopped after optimizer step {self._compared_steps}.")
        self._stops_soon = True
        if not self._frameworks.is_training:  # a Trainer has yet to log this step
            self._stop()

    def _stop_if_due(self) -> None:
        if self._stops_soon:
            self._stop()

    @own_work("save its recording")
    def _save(self) -> None:
        steps, recording, folder = self._steps, self._recording, self._reporter.folder
        if not self._job.is_hollow:
            steps.end()
        recording.passes, recording.lengths = steps.loaders.passes(), steps.loaders.lengths
        recording.is_launched &= os.getpid() == self._started_as
        if not self._replay:
            steps.loaders.save(folder.recording)
        self._side.save(steps.rank)
        if steps.loaders.trained_on:
            recording.given = {"loader": steps.loaders.trained_on[0].contents[0]}
        self._compared = dataclasses.replace(recording, usage=copy.deepcopy(recording.usage))
        self._compared.samples, self._compared.lengths = copy.deepcopy(recording.samples), dict(recording.lengths)
        codec.write(folder.recording_of(recording.rank), self._compared)
        folder.tensors(recording.rank).write_bytes(safetensors.numpy.save(steps.tensors))
        steps.tensors.clear()

    @own_work("list the epochs")
    def _finish(self, *, has_workers: bool) -> None:
        """Listing an epoch uses up its loader, so that waits until the run is over."""
        recording, loaders = self._compared, self._steps.loaders
        if self._conductor:
            self._conductor.end()
        if recording and not self._is_finished:
            self._is_finished = recording.has_listed_epoch = True
            if loaders.trained_on and not self._job.is_hollow and (not self._replay or recording.world_size == 1):
                recording.epoch = epochs.list_epochs(loaders.trained_on, recording.world_size, has_workers)
        if recording or self._job.inspection:
            self.write_recording()
        sys.stdout.flush()
        sys.stderr.flush()

    def _stop(self) -> NoReturn:
        self._finish(has_workers=True)
        self._reporter.finished(self._steps.rank, self._recording.world_size)
        self._reporter.wait_to_be_stopped()


def _serve_in_thread(model: str) -> int:
    from samestep.worker.vllm import server  # few runs need an HTTP server

    return server.serve_in_thread(model)
