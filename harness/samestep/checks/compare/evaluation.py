"""Holding a run's first evaluation to one process that is given the same weights and the same batches."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from samestep.checks.basis import Against, Basis
from samestep.checks.compare import logs
from samestep.checks.compare.dealing import replicas_of
from samestep.checks.compare.gaps import OF_THE_MACHINE
from samestep.checks.compare.replays import on_own_rows
from samestep.checks.run import Evidence, NotApplicable, NothingToCompare
from samestep.records.finding import Finding
from samestep.records.job import Job
from samestep.records.timeline import Evaluation, EvaluationReplay, Reported

#: Running statistics and 16 bits can move a number by this share.
_ROUGH_TOLERANCE = 0.2


def findings(evidence: Evidence) -> list[Finding]:
    run = evidence.run
    by_rank = {entry.rank: entry.evaluation for entry in run.timeline.of("evaluated") if entry.evaluation}
    readers = [by_rank[ranks[0]] for ranks in replicas_of(run) if ranks[0] in by_rank]
    if run.failure:
        raise NothingToCompare("the evaluation of a run that failed is not compared")
    if not readers:
        raise NothingToCompare("the run finished no evaluation over a DataLoader")
    readers = [each for each in readers if each.loader == readers[0].loader]
    if found := list(_miscounted(evidence, readers)):
        evidence.held_to("metrics", Basis(Against.DATA_SET))
        return found
    if not (numbers := _global_numbers(readers[:1] if run.intent.is_exact else readers)) or not all(
        each.batches for each in readers
    ):
        raise NothingToCompare("the evaluation reported no number that all ranks share")
    if not evidence.alone or any(finding.check != "metrics" for finding in evidence.findings):
        raise NothingToCompare("the training itself differs, or has no reference in one process")
    return _against_one_process(evidence, readers, numbers)


def _miscounted(evidence: Evidence, readers: list[Evaluation]) -> Iterator[Finding]:
    """Judged on all rows of the evaluation, also those that were left out here."""
    first = readers[0]
    if not first.is_dealt_out or any(each.rows is None for each in readers):
        return
    counts, size = Counter(row for each in readers for row in each.rows or ()), max(map(len, first.batches), default=1)
    twice, lost = counts.total() - len(counts), first.size - len(counts)
    place = first.location, first.source
    if max(twice, lost) >= len(evidence.run.recordings) * size:
        words = f"leaves out {lost:,}" if lost >= twice else f"counts {twice:,} more than once"
        cause = ", since only some ranks evaluate their share" if len(readers) < len(replicas_of(evidence.run)) else ""
        yield Finding("metrics", f"of its {first.size:,} rows, the evaluation {words}{cause}", *place, kind="rows")
    elif twice or lost:
        words = f"counts {twice} twice, to give all ranks the same number" if twice else f"leaves out {lost}"
        evidence.notes.append(f"of its {first.size:,} rows, the evaluation {words}")


def _global_numbers(readers: list[Evaluation]) -> list[Reported]:
    """A number that differs between ranks is each rank's own."""
    others = [{number.key: number.value for number in each.numbers} for each in readers[1:]]
    return [
        number
        for number in readers[0].numbers
        if math.isfinite(number.value) and not OF_THE_MACHINE.search(number.name.lower())
        if all(_is_near(number, other.get(number.key, number.value), 1e-6) for other in others)
    ]


def _against_one_process(evidence: Evidence, readers: list[Evaluation], numbers: list[Reported]) -> list[Finding]:
    """Each further run rules out one reason for which a number may differ by right."""
    run, share = evidence.run, logs.tolerance_of_numbers(evidence.run)
    is_exact = run.intent.is_exact
    turns = list(itertools.zip_longest(*(each.batches for each in readers)))
    in_turn = [batch for turn in turns for batch in turn if batch]
    plain = EvaluationReplay(readers[0].loader, _each_row_once(in_turn))
    expected, rows = _numbers_of(evidence, plain), sum(map(len, plain.batches))
    if not (numbers := [number for number in numbers if number.key in expected]):
        raise NotApplicable("one process reports none of the evaluation's numbers")
    evidence.held_to("metrics", Basis(Against.ONE_PROCESS, ways=("for the first evaluation",)))
    # A number near zero, such as a margin, is a difference of larger ones and has their noise.
    numbers = [replace(n, rounding=n.rounding + share) if is_exact and abs(n.value) < 1 else n for n in numbers]
    apart = [number for number in numbers if not _is_near(number, expected[number.key], share)]
    if is_exact or run.recording.mixes_rows or run.recording.uses_16_bits:
        apart = [number for number in apart if not _may_have_tipped(number, expected[number.key], rows)]
    if not is_exact and (run.recording.mixes_rows or run.recording.uses_16_bits):
        apart = [number for number in apart if not _is_near(number, expected[number.key], _ROUGH_TOLERANCE)]
    if apart:  # such as the loss of the training, which depends neither on the evaluated weights nor counts the rows
        changed = _numbers_of(evidence, replace(plain, changes_weights=True))
        apart = [n for n in apart if changed.get(n.key, expected[n.key]) != expected[n.key] or expected[n.key] == rows]
    if apart and readers[1:]:  # a mean of means over batches, each of which holds the rows of all ranks
        together = [[row for batch in turn if batch for row in batch] for turn in turns]
        other = _numbers_of(evidence, replace(plain, batches=_each_row_once(together)))
        apart = [n for n in apart if not _depends_on_batches(n, expected[n.key], other.get(n.key, math.nan), share)]
    if apart and is_exact:
        apart = _unlike(evidence, apart, replace(plain, batches=[]), share)
    elif apart:
        apart = _not_meant(evidence, apart, readers, plain, in_turn)
        again = _numbers_of(evidence, replace(plain, reseeds=True)) if apart else {}
        apart = [number for number in apart if _is_same(again.get(number.key), expected[number.key])]
    by_name = {number.name: number for number in reversed(apart)}
    named = [number for number in apart if by_name[number.name] is number][: logs.MOST_FINDINGS if is_exact else 1]
    found = [_finding(number, expected[number.key], len(readers)) for number in named]
    if not found or not run.job.rehearsal.is_short:
        return found
    whole = replace(run.job, rehearsal=replace(run.job.rehearsal, to_its_end=True))
    return logs.explained(found, evidence, whole, _job(evidence, plain))


def _depends_on_batches(number: Reported, expected: float, other: float, share: float) -> bool:
    """Whether the number is that of one process with other batches, or no further off than that one is."""
    return logs.is_within_spread(number.value, expected, abs(other - expected)) or _is_near(number, other, share)


def _not_meant(
    evidence: Evidence,
    apart: list[Reported],
    readers: list[Evaluation],
    plain: EvaluationReplay,
    padded: list[list[int]],
) -> list[Reported]:
    """A script may report the first rank's number alone, or count the rows with which its sampler pads."""
    share = logs.tolerance_of_numbers(evidence.run) / 10
    if readers[1:] and len(apart) > len(
        apart := _unlike(evidence, apart, replace(plain, batches=readers[0].batches), share)
    ):
        evidence.notes.append(
            f"the evaluation at {readers[0].location} reports a number of the first rank's rows alone"
        )
    if apart and padded != plain.batches and any(each.batches != readers[0].batches for each in readers):
        return _unlike(evidence, apart, replace(plain, batches=padded), share)
    return apart


def _unlike(evidence: Evidence, numbers: list[Reported], evaluation: EvaluationReplay, share: float) -> list[Reported]:
    other = _numbers_of(evidence, evaluation)
    return [number for number in numbers if not _is_near(number, other.get(number.key, math.nan), share)]


def _job(evidence: Evidence, evaluation: EvaluationReplay) -> Job:
    job = on_own_rows(evidence)
    return replace(job, rehearsal=replace(job.rehearsal, evaluation=evaluation))


def _numbers_of(evidence: Evidence, evaluation: EvaluationReplay) -> dict[str, float]:
    ways = {", with other weights": evaluation.changes_weights, ", with other random numbers": evaluation.reseeds}
    evidence.tell("evaluating in one process" + "".join(way for way, applies in ways.items() if applies))
    run = evidence.execute(_job(evidence, evaluation))
    if not (found := [entry.evaluation for entry in run.timeline.of("evaluated") if entry.evaluation]):
        why = (
            run.failure.message if run.failure else run.outcome.unsupported or "it did not meet the same loader in time"
        )
        raise NotApplicable(f"one process did not get through the evaluation: {why}; see {run.log}")
    return {number.key: number.value for number in found[0].numbers}


def _each_row_once(batches: list[list[int]]) -> list[list[int]]:
    seen: set[int] = set()
    kept = []
    for batch in batches:
        kept.append([row for row in dict.fromkeys(batch) if row not in seen])
        seen.update(batch)
    return [batch for batch in kept if batch]


def _is_near(number: Reported, other: float, share: float) -> bool:
    return abs(number.value - other) <= share * abs(other) + number.rounding


def _may_have_tipped(number: Reported, expected: float, rows: int) -> bool:
    """Rounding, or each rank's own running statistics, may change the answers of a few rows."""
    for scale in (1, 100):
        count, rounding = expected / scale * rows, (number.rounding + 1e-5 * abs(expected)) / scale * rows
        if (
            0 <= count <= rows
            and abs(count - round(count)) <= rounding
            and abs(number.value - expected) <= 3 * scale / rows
        ):
            return True
    return False


def _is_same(value: float | None, other: float) -> bool:
    return value is not None and math.isclose(value, other, rel_tol=1e-6)


def _finding(number: Reported, expected: float, ranks: int) -> Finding:
    message = f"the logged {number.name} is {number.value:.7g}, against {expected:.7g} in one process"
    for factor, words in ((ranks, "large"), (1 / ranks, "small")):
        if _is_near(number, expected * factor, 0.03):
            message += f"; it is too {words} by the number of ranks"
    values = {"value": number.value, "reference": expected}
    return Finding("metrics", message, number.location, number.source, number.name, numbers=values, side="run")
