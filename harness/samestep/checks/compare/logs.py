"""Holding the numbers that a Trainer logs about its first steps to those of the run's reference."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence

from samestep.checks.basis import Basis, kind_of_replay
from samestep.checks.compare.gaps import OF_THE_MACHINE, SPREADS, Gap
from samestep.checks.compare.replays import Replays, describe
from samestep.checks.compare.tolerances import tolerances_for
from samestep.checks.explain import inspecting, lines, stages
from samestep.checks.explain.inspected import ratio_of
from samestep.checks.run import Evidence, FinishedRun, NothingToCompare
from samestep.records.finding import Finding
from samestep.records.job import Job
from samestep.records.replay import Dealing

#: Some Trainers round what they log to four decimals.
_ROUNDING = 2e-4
#: Ranks and one process may weigh the tokens of a user's rows in different ways, and compute in other types.
_LOOSE = 0.03
MOST_FINDINGS = 3
#: A gap beyond this share of the number is not put down to the batches, however much they move it.
_UNEVEN_BATCHES = 0.05
#: By name and step.
_Logs = dict[tuple[str, int], float]


def tolerance_of_numbers(run: FinishedRun) -> float:
    return max(tolerances_for(run.recording).parameter, _ROUNDING) if run.intent.is_exact else _LOOSE


def findings(evidence: Evidence) -> list[Finding]:
    if not evidence.run.timeline.of("logged"):
        raise NothingToCompare("no Trainer logged a number")
    if not evidence.compared or not evidence.equal or evidence.equal is evidence.compared[0]:
        raise NothingToCompare("the training itself differs, or no simpler run equals it")
    subject, reference = evidence.compared[0], evidence.equal
    own, expected, share = _global_logs(subject), _logs([reference]), tolerance_of_numbers(subject)
    differing = {name: gap for name, _ in own if (gap := _first_gap(own, expected, name, share))}
    others = _other_equals(evidence, subject, reference)
    while differing and (other := next(others, None)) is not None:
        if not other and not subject.intent.is_exact:
            raise NothingToCompare("a logged number may be a mean over micro-batches, which could not be replayed")
        differing = {
            name: gap
            for name, gap in differing.items()
            if not other or (_first_gap(own, other, name, share) and not _depends_on_batches(gap, other))
        }
    where = describe(reference)
    evidence.held_to("metrics", Basis(kind_of_replay(reference.job), ways=("for the training's logs",)))
    found = [
        Finding(
            "metrics",
            f"the logged {name} is {gap.value:.7g}, against {gap.expected:.7g} in {where}",
            kind=name,
            step=gap.step,
            numbers=gap.numbers,
        )
        for name, gap in list(differing.items())[:MOST_FINDINGS]
    ]
    return explained(found, evidence, subject.job, reference.job) if found else []


def explained(found: Sequence[Finding], evidence: Evidence, wrong: Job, right: Job) -> list[Finding]:
    """Place findings about reported numbers. The training agrees, so a number is scaled or gathered wrongly."""
    own, other = inspecting.inspect(evidence, "this run", [wrong]), inspecting.inspect(evidence, "one process", [right])
    placed = []
    for finding in found:
        value, expected = finding.numbers["value"], finding.numbers["reference"]
        is_count = value.is_integer() and expected.is_integer()  # it may be off by the same factor as a loss by chance
        cause = None if is_count else lines.in_logged_number(own, other, ratio_of(value, expected))
        placed.append(stages.placed(finding, "loss" if cause else "reduction", cause))
    return stages.blamed(placed, "run", "this run: no plainer run reports what it reports")


def _logs(runs: Sequence[FinishedRun], rank: int = 0) -> _Logs:
    """Return what that rank logged. Several runs stand for the ranks of one, and give their mean."""
    values: dict[tuple[str, int], list[float]] = {}
    for entry in (entry for run in runs for entry in run.timeline.of("logged", rank)):
        for name in (name for name in entry.numbers if not OF_THE_MACHINE.search(name) and name != "learning_rate"):
            values.setdefault((name, entry.step), []).append(entry.numbers[name])
    return {key: statistics.fmean(each) for key, each in values.items()}


def _global_logs(run: FinishedRun) -> _Logs:
    """A user's script may log each rank's own number on purpose, which then differs between the ranks."""
    first, *others = (_logs([run], rank) for rank in range(len(run.recordings)))
    local = {name for other in others for (name, step), value in other.items() if first.get((name, step)) != value}
    return {key: value for key, value in first.items() if run.intent.is_exact or key[0] not in local}


def _other_equals(evidence: Evidence, subject: FinishedRun, reference: FinishedRun) -> Iterator[_Logs]:
    """A trainer may average a number over the ranks' rows together, or over each micro-batch apart."""
    replay = reference.job.replay
    if not replay or not replay.dealing:
        return
    replays = Replays(evidence, in_fp32=replay.in_fp32)
    if replay.dealing.is_merged or len(replay.dealing.turns) > 1:
        together = replays.in_one_process(subject, Dealing(replays.replicas, [replays.everyone]))
        yield _logs([together.run] if together else [])
    in_turn = None if subject.recording.samples else replays.micro_batches(subject)
    yield _logs([each.run for each in ([in_turn] if in_turn else replays.parts(subject) or [])])


def _depends_on_batches(gap: Gap, other: _Logs) -> bool:
    """Whether two plain runs differ about as much, as they do in a mean of means over batches that are drawn anew."""
    spread = abs(other.get((gap.quantity, gap.step), math.nan) - gap.expected)
    return is_within_spread(gap.value, gap.expected, SPREADS * spread)


def is_within_spread(value: float, expected: float, spread: float) -> bool:
    """`spread` is how far other batches move the number in one process, and NaN where that is not known."""
    gap = abs(value - expected)
    return gap <= spread and gap <= _UNEVEN_BATCHES * abs(expected)


def _first_gap(own: _Logs, expected: _Logs, name: str, share: float) -> Gap | None:
    pairs = [(key[1], own[key], expected[key]) for key in own if key[0] == name and key in expected]
    gaps = [
        Gap.of_numbers(name, step, value, target, share * max(1.0, abs(target)))
        for step, value, target in pairs
        if not (math.isnan(value) and math.isnan(target)) and value != target
    ]
    beyond = [gap for gap in gaps if not gap.is_tolerated]
    # An accuracy jumps where rounding tips one comparison. That is rare in fp32, and common in fewer bits.
    is_share = all(0 <= value <= 1 and 0 <= target <= 1 for _, value, target in pairs)
    if is_share and (share > _ROUNDING or len(beyond) < min(2, len(pairs))):
        return None
    return beyond[0] if beyond else None
