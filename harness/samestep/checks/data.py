"""`data`: in an epoch, the ranks read different rows and lose none. Those of a command also shuffle them anew."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator

from samestep.checks import epochs as trainer_epochs
from samestep.checks.commands.steps import recording_of
from samestep.checks.run import Evidence, NothingToCompare
from samestep.records.finding import Finding
from samestep.records.recording import Epoch

#: Two shuffles of fewer rows are too often the same by chance.
_LEAST_SHUFFLED_ROWS = 8


check = trainer_epochs.check


def check_command(evidence: Evidence) -> list[Finding]:
    run = evidence.run
    if axis := recording_of(run).model_axis:
        raise NothingToCompare(f"the ranks along the mesh axis {axis!r} are meant to read the same rows")
    # accelerate may read on the first rank alone, and send the others their share.
    epochs = [epoch for trace in run.traces if trace.recording and (epoch := trace.recording.epoch) and epoch.rows]
    if not epochs:
        return _same_inputs(evidence)
    alone = recording_of(evidence.compared[1]).epoch if evidence.compared else None
    findings = [*_same_rows(epochs, alone), *_same_rows_in_workers(epochs[0]), *_same_order(epochs[0])] or list(
        _lost_rows(evidence, epochs, alone)
    )
    why = (("why", "this line reads the loader; look at how its sampler or its dataset is built"),)
    return [
        dataclasses.replace(finding, location=epochs[0].location, source=epochs[0].source, details=why)
        for finding in findings
    ]


def _same_inputs(evidence: Evidence) -> list[Finding]:
    """Without a loader to list, only what reaches the model can be compared."""
    run = evidence.run
    inputs = [[step.facts.inputs for step in trace.steps if step.facts] for trace in run.traces]
    losses = [[step.loss for step in trace.steps] for trace in run.traces]
    if len(inputs) > 1 and None not in inputs[0] and inputs[0] == inputs[1] and losses[0] == losses[1]:
        message = "the ranks read the same rows: ranks 0 and 1 gave the model the same input in every step"
        return [Finding("data", message, kind="same rows")]
    if recording_of(run).passes:
        raise NothingToCompare("an epoch cannot be listed, as where a sampler gives packs instead of rows")
    raise NothingToCompare("no DataLoader feeds the loop, so the rows of an epoch cannot be listed")


def _padding(epochs: list[Epoch]) -> int:
    """Samplers repeat or drop up to one batch for each rank, so that all ranks take the same number of steps."""
    return len(epochs) * epochs[0].batch_size


def _same_rows(epochs: list[Epoch], alone: Epoch | None) -> Iterator[Finding]:
    first, read = epochs[0], sum(len(epoch.rows) for epoch in epochs)
    if len(epochs) == 1 or any(epoch.dataset != first.dataset for epoch in epochs):
        return
    distinct = {row for epoch in epochs for row in epoch.rows}
    if first.dealt_rows is not None and len(set(first.rows)) * len(epochs) < read:
        return  # one sampler repeats rows, and its batches are dealt out
    if alone and first.is_whole and len(distinct) >= len(set(alone.rows)) and read <= len(alone.rows):
        return  # one process reads each row as often
    if first.dealt_rows is not None and not alone:
        return
    shared = sum(len(set(epoch.rows)) for epoch in epochs) - len(distinct)
    length = min(len(epoch.rows) for epoch in epochs)
    is_identical = len(set(first.rows)) > 1 and any(epoch.rows[:length] == first.rows[:length] for epoch in epochs[1:])
    # Rows that are drawn with replacement, or that a dataset holds twice, meet on several ranks by chance.
    has_repeats = any(len(set(epoch.rows)) < len(epoch.rows) for epoch in epochs)
    # A sampler either pads an epoch or drops its end, so rows that are shared while others are lost are no padding.
    lost = len(set(alone.rows)) - len(distinct) if alone and alone.is_whole and first.is_whole else 0
    overlaps = shared >= _padding(epochs) or min(shared, lost) >= max(first.batch_size, len(epochs))
    if is_identical or (overlaps and not has_repeats):
        several = sum(count > 1 for count in Counter(row for epoch in epochs for row in set(epoch.rows)).values())
        scope = "of an epoch" if first.is_whole else "at the start of an epoch"
        message = (
            f"the ranks read the same rows: {several} of the {len(distinct)} rows {scope} reach more than one rank"
        )
        yield Finding("data", message, kind="same rows")


def _same_rows_in_workers(epoch: Epoch) -> Iterator[Finding]:
    """Each worker has its own copy of a stream, and the workers take turns to give a batch."""
    size, copies = epoch.batch_size, Counter(epoch.rows)
    if (
        epoch.workers > 1
        and not epoch.dataset
        and len(copies) > size
        and epoch.rows[:size] == epoch.rows[size : 2 * size]
    ):
        message = f"the loader's {epoch.workers} workers read the same rows: the stream is not split among them"
        yield Finding("data", message, kind="same rows")


def _lost_rows(evidence: Evidence, epochs: list[Epoch], alone: Epoch | None) -> Iterator[Finding]:
    """Only one process can say how many rows an epoch should have, since a sampler may leave some out on purpose."""
    if len(evidence.run.traces) == 1:
        return
    if alone is None or not alone.is_whole or not all(epoch.is_whole for epoch in epochs):
        why = "the epoch is too long to list" if alone else "that takes a reference in one process"
        evidence.notes.append(f"rows that an epoch loses were not looked for: {why}")
        return
    # Indices into different datasets cannot be compared, but where each rank has its own, their numbers add up.
    read, expected = len({(epoch.dataset, row) for epoch in epochs for row in epoch.rows}), len(set(alone.rows))
    lost = expected - read
    if expected < len(alone.rows) and alone.dataset:
        lost = len(alone.rows) - sum(len(epoch.rows) for epoch in epochs)  # draws with replacement differ by chance
    if lost >= len(evidence.run.traces) * epochs[0].batch_size:
        message = f"an epoch loses rows: the ranks together read {read} of the {expected} that one process reads"
        yield Finding("data", message, kind="lost rows")


def _same_order(epoch: Epoch) -> Iterator[Finding]:
    later = epoch.next_rows or []
    if len(set(later)) >= _LEAST_SHUFFLED_ROWS and later == epoch.rows[: len(later)]:
        message = (
            "the order repeats: the sampler shuffles, but the second epoch has the order of the first; call its "
            "set_epoch before each"
        )
        yield Finding("data", message, kind="same order")
