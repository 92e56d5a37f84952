"""`data`: in an epoch, the ranks read different rows and lose none, and the next epoch is shuffled anew."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator

from samestep.checks import promised_rows, rollouts
from samestep.checks.basis import Against, Basis
from samestep.checks.compare.dealing import readers_of
from samestep.checks.run import Evidence, NotApplicable, NothingToCompare
from samestep.records.finding import Finding
from samestep.records.recording import Epoch, Recording

#: Two shuffles of fewer rows are too often the same by chance.
_LEAST_SHUFFLED_ROWS = 8


def check(evidence: Evidence) -> list[Finding]:
    run = evidence.run
    # Ranks that compute one forward pass together are meant to read the same rows, so one of them speaks for all.
    recordings = [run.recordings[ranks[0]] for ranks in readers_of(run)]
    counted = promised_rows.findings(evidence)
    # accelerate may read on the first rank alone, and send the others their share.
    epochs = [recording.epoch for recording in recordings if recording.epoch and recording.epoch.rows]
    if any(each.passes for each in recordings) and not all(each.has_listed_epoch for each in recordings):
        raise (NothingToCompare if run.failure else NotApplicable)("the run ended before every rank listed its rows")
    if not epochs and counted is not None:
        return counted
    if not epochs:
        findings = _same_stream(recordings)
        if findings and "rollouts" in evidence.settings.checks and any(rollouts.same_draws(recordings)):
            raise NothingToCompare("the model's input holds the samples, which the ranks draw alike")
        if findings and recordings[0].is_synthetic:
            evidence.notes.append("the ranks draw the same random rows, which would be a fault with real data")
            return []
        return findings
    alone = evidence.alone.recording.epoch if evidence.alone else None
    findings = [
        *_same_rows(epochs, alone),
        *_split_differently(epochs),
        *_same_rows_in_workers(epochs[0]),
        *_same_order(epochs[0]),
    ] or (list(_lost_rows(evidence, epochs, alone, len(recordings))) if counted is None else counted)
    why = (("why", "this line reads the loader; look at how its sampler or its dataset is built"),)
    return [
        dataclasses.replace(finding, location=epochs[0].location, source=epochs[0].source, details=why)
        for finding in findings
    ]


def _same_stream(recordings: list[Recording]) -> list[Finding]:
    """Without a loader to list, only what reaches the model can be compared. Ranks may be some batches apart in it."""
    if len(recordings) == 1:
        return []
    if not all(recording.stream for recording in recordings):
        raise NothingToCompare("neither a DataLoader nor the model's input shows which rows the loop trains on")
    seen: dict[tuple[int, ...], tuple[int, int]] = {}
    for number, recording in enumerate(recordings):
        rows = recording.stream
        for start in range(len(rows) - _LEAST_SHUFFLED_ROWS + 1):
            stretch = tuple(rows[start : start + _LEAST_SHUFFLED_ROWS])
            other, at = seen.setdefault(stretch, (number, start))
            # A few distinct rows, such as the masks of a small model, line up by chance.
            if other != number and len(set(stretch)) > _LEAST_SHUFFLED_ROWS // 2:
                apart = f", {abs(at - start)} rows apart" if at != start else ""
                message = f"the ranks read the same rows: two of them give the model the same stream of rows{apart}"
                why = (
                    (("why", "this line takes a batch; seed or offset it by the rank"),)
                    if recording.batch_location
                    else ()
                )
                return [
                    Finding("data", message, recording.batch_location, recording.batch_source, "same rows", details=why)
                ]
    return []


def _split_differently(epochs: list[Epoch]) -> Iterator[Finding]:
    """Ranks may each have a data set of their own, but those must then have no rows in common."""
    if len({epoch.dataset for epoch in epochs}) > 1 and all(len(set(e.contents)) == len(e.contents) for e in epochs):
        counts = Counter(row for epoch in epochs for row in epoch.contents)
        if (shared := sum(count > 1 for count in counts.values())) >= _padding(epochs):
            message = f"the ranks split the data differently: {shared} of {len(counts)} rows reach more than one rank"
            yield Finding("data", message, kind="same rows")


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


def _lost_rows(evidence: Evidence, epochs: list[Epoch], alone: Epoch | None, readers: int) -> Iterator[Finding]:
    """Only one process can say how many rows an epoch should have, since a sampler may leave some out on purpose."""
    if readers == 1:
        return
    if alone is None or not alone.is_whole or not all(epoch.is_whole for epoch in epochs):
        why = "the epoch is too long to list" if alone else "that takes a reference in one process"
        evidence.remarks.append(f"rows that an epoch loses were not looked for: {why}")
        return
    evidence.held_to("data", Basis(Against.RANKS), Basis(Against.ONE_PROCESS))
    # Indices into different datasets cannot be compared, but where each rank has its own, their numbers add up.
    read, expected = len({(epoch.dataset, row) for epoch in epochs for row in epoch.rows}), len(set(alone.rows))
    lost = expected - read
    if expected < len(alone.rows) and alone.dataset:
        lost = len(alone.rows) - sum(len(epoch.rows) for epoch in epochs)  # draws with replacement differ by chance
    if lost >= readers * epochs[0].batch_size:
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
