"""One process of a command under `samestep check`: its first steps are recorded or replayed, and the rest rehearsed."""

from __future__ import annotations

import collections
import copy
import os
import sys
from pathlib import Path
from typing import NoReturn

from samestep.records import changes
from samestep.records.job import Command, Job
from samestep.records.recording import Recording
from samestep.records.trace import Trace
from samestep.worker.command import epochs, plain
from samestep.worker.command.rehearsal import sizes, snapshots
from samestep.worker.command.rehearsal.board import Board
from samestep.worker.command.rehearsal.conductor import Conductor
from samestep.worker.command.rehearsal.cuts import Cuts
from samestep.worker.command.rehearsal.evaluation import FirstEvaluation
from samestep.worker.command.rehearsal.files import Files
from samestep.worker.command.rehearsal.frameworks import Frameworks
from samestep.worker.command.sides import Replaying, Storing
from samestep.worker.command.steps import Steps
from samestep.worker.recorder.meter import meter
from samestep.worker.recorder.recorder import Recorder
from samestep.worker.refusals import own_work
from samestep.worker.reporter import Reporter


class CheckedProcess:
    """Hooks the recorder up to whatever this process trains, from the import of torch on.

    A process that never runs a backward pass, such as a launcher, is left to end by itself.
    """

    def __init__(self, job: Job, reporter: Reporter, *, is_launched: bool) -> None:
        assert isinstance(job.workload, Command)
        self._job, self._reporter, self._replay = job, reporter, job.workload.replay
        self._rehearsal = job.workload.rehearsal
        self._started_as = os.getpid()
        self._recording = Recording(is_launched=is_launched)
        self._trace = Trace(0, [], recording=self._recording)
        self._recorder = Recorder(reporter.folder, self._trace, {})
        #: The recording as the compared steps left it. The hooks go on writing to their own.
        self._compared: Recording | None = None
        meter.start(self._trace.usage, is_measuring=job.is_measuring)
        replay = self._replay
        self._side = Replaying(replay) if replay else Storing(reporter.folder.recording)
        self._steps = Steps(self._recorder, self._recording, self._side, replay, self._after_step)
        self._steps.on_forward = lambda: reporter.send("training")
        self._steps.on_batch = lambda: reporter.send("fetching")
        self._steps.install()
        self._note_framework = plain.watch_frameworks(self._recording)
        plain.watch_randomness(self._recording, without_dropout=replay is not None)
        plain.watch_reductions(self._recording, without_compression=replay is not None)
        if replay and replay.in_fp32:
            plain.compute_in_fp32()
        self._recorder.inspect(job.inspection)
        self._conductor = self._rehearse()

    def _rehearse(self) -> Conductor | None:
        """Every run of a command is shrunk alike, so that all take the same first steps. Only some go on after them."""
        job, folder, steps, resumption = self._job, self._reporter.folder, self._steps, self._rehearsal.resumption
        board = Board(folder.recording, steps.note_rank, is_first_stage=not folder.trace(0).exists())
        is_replay = self._replay and not self._rehearsal.evaluation
        cuts = Cuts(board, steps.loaders)
        checkpoint = (
            str(snapshots.as_seen_here(resumption.checkpoint)) if resumption and resumption.checkpoint else None
        )
        Frameworks(board, None if is_replay else cuts, self._recording, job.steps, checkpoint).install()
        sizes.shrink_thresholds()
        if self._rehearsal.cuts:
            sizes.cut_datasets(lambda: board.write_once("cut"))
        if is_replay or job.inspection or job.is_measuring or not self._rehearsal.goes_on:
            return None
        source = Path(job.source or folder.recording)
        evaluation = FirstEvaluation(board, steps.models, source, self._rehearsal.evaluation)
        evaluation.is_over = bool(resumption) or not board.is_first_stage
        conductor = Conductor(
            board, cuts, Files(board, [folder.path, source]), evaluation, steps, self._recording, self._stop
        )
        conductor.install(self._rehearsal)
        if job.source or not board.is_first_stage:  # only the first run's first training is compared
            steps.passes.is_over, steps.loaders.is_storing = True, False
        return conductor

    def before_exit(self, *, is_clean: bool) -> None:
        """A script that ends by itself has taken all the steps that it will."""
        if self._steps.pid != os.getpid():
            return
        if not self._steps.passes.is_over and is_clean:
            self._end_compared_steps()
        self._finish(has_workers=False)
        if self._rehearsal.evaluation and is_clean:
            self._stop()

    def _after_step(self, counts: collections.Counter[int]) -> None:
        self._note_framework()
        if self._replay:
            is_last = counts.total() >= self._replay.steps
        else:
            # Every optimizer takes its steps, unless one of them steps far more rarely than the others.
            is_last = min(counts.values()) >= self._job.steps or max(counts.values()) >= 2 * self._job.steps
            if self._steps.rank == 0:
                self._reporter.send("progress", f"step {max(counts.values())} of {self._job.steps}")
        if is_last:
            self._end_compared_steps()

    def _end_compared_steps(self) -> None:
        self._save()
        if not self._conductor:
            if not self._replay:
                changes.note(f"The command was stopped after optimizer step {self._job.steps}.")
            self._stop()
        if self._steps.rank == 0:
            self._reporter.send("progress", "going on to the end of the run")
        seconds = self._conductor.go_on(cuts=self._rehearsal.cuts)
        self._reporter.send("compared", rank=self._steps.rank, world_size=self._recording.world_size, seconds=seconds)

    @own_work("save its recording")
    def _save(self) -> None:
        steps, recording = self._steps, self._recording
        steps.keep_weights()
        steps.passes.is_over, steps.loaders.is_storing = True, False
        recording.passes, recording.lengths = steps.loaders.passes(), steps.loaders.lengths
        recording.is_launched &= os.getpid() == self._started_as
        if not self._replay:
            steps.loaders.save(self._reporter.folder.recording)
        self._side.save(steps.rank)
        if steps.loaders.trained_on:
            recording.given = {"loader": steps.loaders.trained_on[0].first_batch}
        self._compared = self._trace.recording = copy.deepcopy(recording)
        self._trace.rank, self._trace.usage = steps.rank, copy.deepcopy(self._trace.usage)
        self._recorder.write_trace()
        self._recorder.finish()

    @own_work("list the epochs")
    def _finish(self, *, has_workers: bool) -> None:
        """Listing an epoch uses up its loader, so that waits until the run is over."""
        recording, self._compared = self._compared, None
        if self._conductor:
            self._conductor.end()
        if recording:
            recording.stream, recording.has_listed_epoch = self._recording.stream, True
            if self._steps.loaders.trained_on and (not self._replay or recording.world_size == 1):
                recording.epoch = epochs.list_epochs(self._steps.loaders.trained_on, recording.world_size, has_workers)
            self._recorder.write_trace()
        sys.stdout.flush()
        sys.stderr.flush()

    def _stop(self) -> NoReturn:
        self._finish(has_workers=True)
        self._reporter.finished(self._steps.rank, self._recording.world_size)
        self._reporter.wait_to_be_stopped()
