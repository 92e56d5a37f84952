"""One process of a command under `samestep check`: it is recorded or replayed, and stopped after its steps."""

from __future__ import annotations

import collections
import itertools
import os
import sys
from typing import NoReturn

from samestep.records import changes
from samestep.records.job import Command, Job
from samestep.records.recording import Recording
from samestep.records.trace import Trace
from samestep.worker.command import epochs, plain
from samestep.worker.command.loaders import Iteration
from samestep.worker.command.sides import Replaying, Storing
from samestep.worker.command.steps import Steps
from samestep.worker.recorder.meter import meter
from samestep.worker.recorder.recorder import Recorder
from samestep.worker.refusals import own_work
from samestep.worker.reporter import Reporter

#: The time that a script gets to reach its next epoch once the first has been cut short.
_NEXT_EPOCH_SECONDS = 15.0
_NEXT_EPOCH_ROWS = 64
_FURTHER_BATCHES, _FURTHER_BATCHES_SECONDS = 16, 4.0


class CheckedProcess:
    """Hooks the recorder up to whatever this process trains, from the import of torch until it has taken its steps.

    A process that never runs a backward pass, such as a launcher, is left to end by itself.
    """

    def __init__(self, job: Job, reporter: Reporter, *, is_launched: bool) -> None:
        assert isinstance(job.workload, Command)
        self._job, self._reporter, self._replay = job, reporter, job.workload.replay
        self._started_as = os.getpid()
        self._recording = Recording(is_launched=is_launched)
        self._trace = Trace(0, [], recording=self._recording)
        self._recorder = Recorder(reporter.folder, self._trace, {})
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

    def before_exit(self, *, is_clean: bool) -> None:
        """A script that ends by itself has taken all the steps that it will. Nothing after it in the command runs."""
        if self._steps.pid != os.getpid():
            return
        if not self._steps.passes.is_over and is_clean:
            self._save()
            self._report_finished()
        if self._steps.passes.is_over:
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
        if not is_last:
            return
        if not self._replay:
            changes.note(
                f"The command was stopped after {self._job.steps} optimizer step{'s' * (self._job.steps > 1)}."
            )
        self._save()
        trained_on = self._steps.loaders.trained_on
        if not self._replay and not trained_on and self._recording.world_size > 1:
            self._watch_further_batches()
            return
        if self._replay or not self._recording.epoch or not epochs.is_meant_to_reshuffle(trained_on[0].base):
            self._report_finished()
            self._stop()
        if second := next((each for each in trained_on[1:] if self._reads_first_dataset(each)), None):
            epoch = epochs.list_epoch(second)
            self._note_next_epoch(epoch.rows if epoch else None)
        changes.note("The first epoch was then cut short, to see whether the next one has another order.")
        self._report_finished(lingers=_NEXT_EPOCH_SECONDS)
        self._steps.loaders.on_iteration = self._on_later_iteration

    def _watch_further_batches(self) -> None:
        """Ranks that draw the same stream may be some batches apart in it."""
        further = itertools.count(1)

        def note() -> None:
            self._recorder.write_trace()
            if next(further) == _FURTHER_BATCHES:
                self._stop()

        self._steps.passes.on_rows = note
        self._report_finished(lingers=_FURTHER_BATCHES_SECONDS)

    def _reads_first_dataset(self, iteration: Iteration) -> bool:
        first = self._steps.loaders.trained_on[0]
        return iteration.loader.dataset is first.loader.dataset and iteration.site == first.site

    def _on_later_iteration(self, iteration: Iteration) -> None:
        if self._reads_first_dataset(iteration):
            self._note_next_epoch(epochs.first_rows(iteration.base, _NEXT_EPOCH_ROWS))

    def _note_next_epoch(self, rows: list[int] | None) -> NoReturn:
        assert self._recording.epoch
        self._recording.epoch.next_rows = rows and rows[:_NEXT_EPOCH_ROWS]
        self._recorder.write_trace()
        self._report_finished()
        self._stop()

    @own_work("save its recording")
    def _save(self) -> None:
        steps, recording = self._steps, self._recording
        steps.keep_weights()
        steps.passes.is_over = True
        recording.passes, recording.lengths = steps.loaders.passes(), steps.loaders.lengths
        recording.is_launched &= os.getpid() == self._started_as
        if not self._replay:
            steps.loaders.save(self._reporter.folder.recording)
        self._side.save(steps.rank)
        if steps.loaders.trained_on:
            recording.given = {"loader": steps.loaders.trained_on[0].first_batch}
        if steps.loaders.trained_on and (not self._replay or recording.world_size == 1):
            recording.epoch = epochs.list_epoch(steps.loaders.trained_on[0], with_contents=recording.world_size > 1)
        self._trace.rank = steps.rank
        self._recorder.write_trace()
        self._recorder.finish()
        sys.stdout.flush()
        sys.stderr.flush()

    def _report_finished(self, lingers: float = 0.0) -> None:
        self._reporter.finished(self._steps.rank, self._recording.world_size, lingers)

    def _stop(self) -> NoReturn:
        self._reporter.wait_to_be_stopped()
