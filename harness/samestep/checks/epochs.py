"""The `data` check of a trainer: each row that it was given is trained on once in each epoch."""

from __future__ import annotations

from collections import Counter

from samestep.checks.run import Evidence, FinishedRun, NothingToCompare
from samestep.records.finding import Finding
from samestep.records.trace import row_mark


def check(evidence: Evidence) -> list[Finding]:
    run, job = evidence.run, evidence.run.job
    promised = run.traces[0].promised_rows
    if not promised or job.trainer_args.get("packing"):
        raise NothingToCompare("the rows are packed, or did not come from run.dataset")
    if job.layout.mesh.context > 1 or run.traces[0].steps_per_sample > 1:
        raise NothingToCompare("no rank sees whole rows, or no step all that it sampled")
    if evidence.findings and not job.rows and job.data != "stream":
        raise NothingToCompare("another check has found a fault in the same steps")
    # Rows that begin alike are counted as one, which is then due as often as they are.
    owners = {mark: marks[0] for marks in reversed(promised) for mark in marks}
    due = Counter(owners[marks[0]] for marks in promised)
    per_epoch, taken = job.steps_per_epoch or job.steps, min(len(trace.steps) for trace in run.traces)
    for first in range(1, job.steps - per_epoch + 2, per_epoch):
        marks = _marks(run, range(first, min(first + per_epoch, taken + 1)))
        if (first == 1 and not marks) or not owners.keys() >= set(marks):
            raise NothingToCompare("the trainer reshapes its rows, so they cannot be told apart")
        if finding := _miscounted(
            run, Counter(map(owners.__getitem__, marks)), due, first // per_epoch + (per_epoch > 1)
        ):
            return [finding]
    return []


def _marks(run: FinishedRun, steps: range) -> list[str]:
    return [row_mark(map(int, row.split())) for step in steps for row in run.rows(step) if row]


def _miscounted(run: FinishedRun, seen: Counter[str], due: Counter[str], epoch: int) -> Finding | None:
    padding = (run.job.padded_rows or due.total()) - due.total()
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
