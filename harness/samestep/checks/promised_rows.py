"""The part of `data` for a script that has named its rows: each of them reaches the model once in each epoch."""

from __future__ import annotations

from collections import Counter

from samestep.checks.compare.dealing import replicas_of
from samestep.checks.compare.numbers import steps_taken
from samestep.checks.run import Evidence, FinishedRun
from samestep.records.finding import Finding, Kind
from samestep.records.tokens import row_mark


def findings(evidence: Evidence) -> list[Finding] | None:
    """Return None if the rows cannot be counted where they reach the model."""
    run, intent = evidence.run, evidence.run.intent
    promised, per_epoch, taken = intent.rows, intent.steps_per_epoch, steps_taken(run)
    is_split = intent.layout is not None and intent.layout.mesh.context > 1
    reuses_samples = 0 < len(run.recording.samples) < taken
    if not promised or is_split or reuses_samples or any(f.kind == Kind.STEPS for f in evidence.findings):
        return None
    # Rows that begin alike are counted as one, which is then due as often as they are.
    owners = {mark: marks[0] for marks in reversed(promised) for mark in marks}
    due = Counter(owners[marks[0]] for marks in promised)
    for first in range(1, min(run.job.steps or 0, intent.steps or 0) - per_epoch + 2, per_epoch):
        marks = _marks(run, range(first, min(first + per_epoch, taken + 1)))
        if (first == 1 and not marks) or not owners.keys() >= set(marks):
            return None  # the trainer reshapes its rows
        if first + per_epoch > taken and _spills_over(run):
            return None
        if finding := _miscounted(run, Counter(map(owners.__getitem__, marks)), due, (first - 1) // per_epoch + 1):
            return [finding]
    return []


def _spills_over(run: FinishedRun) -> bool:
    """accelerate ends an accumulation early at a loader's last batch, whose other rows then fall into further steps."""
    steps = run.recording.steps
    return len(steps[-1].micro_batches) < run.recording.accumulation and run.timeline.last_step > len(steps)


def _marks(run: FinishedRun, steps: range) -> list[str]:
    readers = [run.recordings[ranks[0]] for ranks in replicas_of(run)]
    return [row_mark(row) for reader in readers for step in steps for row in reader.steps[step - 1].tokens]


def _miscounted(run: FinishedRun, seen: Counter[str], due: Counter[str], epoch: int) -> Finding | None:
    padding = run.intent.padding
    # A row reaches the model once for each of its answers or samples.
    passes = max(min((count // due[mark] for mark, count in seen.items()), default=1), 1)
    lost = sum(count for mark, count in due.items() if mark not in seen)
    repeated = sum(max(count // passes - due[mark], 0) for mark, count in seen.items())
    if lost > max(-padding, 0):
        message = f"an epoch loses rows: epoch {epoch} trains on {due.total() - lost} of the {due.total()} rows"
        return Finding("data", message, kind="lost rows")
    if repeated > max(padding, 0):
        message = f"an epoch repeats rows: epoch {epoch} has {repeated} repeats, and padding explains {max(padding, 0)}"
        return Finding("data", message, kind="repeated rows")
    return None
