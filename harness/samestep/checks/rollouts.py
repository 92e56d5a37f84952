"""`rollouts`: a loop's samples come from its policy, differ between ranks, and keep their prompts and their numbers."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator

from samestep.checks.basis import Against, Basis
from samestep.checks.compare.dealing import readers_of
from samestep.checks.compare.samplers import Comparison, Versions
from samestep.checks.run import Evidence, NoSubject, NotApplicable
from samestep.records import rollouts
from samestep.records.finding import Finding
from samestep.records.recording import Recording
from samestep.records.rollouts import Completion, Generation, Place, PolicyLog

#: Samplers with generators of their own draw the same with a chance of e to the minus this.
_NO_CHANCE = 20.0
#: Shorter runs of tokens turn up elsewhere by chance.
_DISTINCTIVE = 4
#: Log-probabilities or rewards that differ by less may be the same ones, rounded otherwise.
_ROUNDING = 1e-2
_SAME_SAMPLES = "the ranks sample the same completions for the same prompts; seed each rank's generator apart"


def check(evidence: Evidence) -> list[Finding]:
    run, folder = evidence.run, evidence.run.folder.recording
    if not any(recording.samples for recording in run.recordings):
        raise NoSubject("the loop does not sample")
    generations, logs = rollouts.read_generations(folder), rollouts.read_policy_logs(folder)
    # Ranks that compute one forward pass together are meant to draw the same, so one of them speaks for all.
    readers = [run.recordings[ranks[0]] for ranks in readers_of(run)]
    rules = (
        same_draws(readers),
        _same_completions(generations),
        _other_log_probabilities(generations, logs),
        _other_prompts(generations, logs),
        _other_rewards(generations, logs),
    )
    findings = [finding for rule in rules for finding in itertools.islice(rule, 1)]
    versions = Versions(rollouts.folder_in(folder), logs)
    in_order = sorted((each for each in generations if each.weights and logs), key=lambda each: each.time)
    compared = [each for each in map(versions.compare, in_order) if each]
    findings[:0] = itertools.islice(_other_weights(compared, logs[0].allowed_lag, evidence), 1) if compared else ()
    if (
        not findings
        and any(each.engine_place for each in generations)
        and not any(each.is_telling for each in compared)
    ):
        raise NotApplicable("the policy did not change between two generations, so stale weights would not show")
    if not findings and _are_untraced(generations, logs):
        raise NotApplicable("none of the engine's completions is in the rows that were trained on")
    evidence.held_to("rollouts", Basis(Against.POLICY, ways=_left_out(generations, logs)))
    return findings


def _left_out(generations: list[Generation], logs: list[PolicyLog]) -> tuple[str, ...]:
    """A loop may compute its rewards, or keep an engine's log-probabilities, where they cannot be seen."""
    has_engine = any(each.engine_place for each in generations)
    unseen = {
        "without the rewards": not any(log.scored for log in logs),
        "without the log-probabilities": has_engine and not any(_with_used_numbers(generations, logs)),
    }
    return tuple(words for words, is_unseen in unseen.items() if is_unseen)


def _finding(kind: str, message: str, place: Place | None, **facts: int | None) -> Finding:
    location, source = place or (None, None)
    return Finding("rollouts", message, location, source, kind, facts.get("rank"), facts.get("step"))


def _other_weights(compared: list[Comparison], allowed_lag: int | None, evidence: Evidence) -> Iterator[Finding]:
    """A loop without a setting for it may still refresh its sampler every few steps on purpose, and then catches up."""
    if allowed_lag is None and any(each.is_telling and not each.others for each in compared):
        lags = [each.version - old for each in compared for old in each.others.values() if old is not None]
        allowed_lag = max(lags, default=0)
        evidence.notes += [f"the sampler was up to {allowed_lag} updates behind the policy"] if allowed_lag else []
    for each in compared:
        generation, oldest = each.generation, each.version - (allowed_lag or 0)
        if not (wrong := {name: old for name, old in each.others.items() if old is None or old < oldest}):
            continue
        name, old = next(iter(wrong.items()))
        origin = generation.origins[name]
        tensors = f"{len(wrong)} of its {each.compared} tensors, such as {name},"
        state = "are not the policy's" if old is None else f"are those from before update {old + 1}"
        message = f"the sampler of step {each.version + 1} has other weights than the policy: {tensors} {state}"
        kind, rank = "wrong weights" if old is None else "stale weights", next(iter(generation.ranks), None)
        yield _finding(kind, f"{message}; that tensor was {origin.how}", origin.place, rank=rank, step=each.version + 1)


def same_draws(recordings: list[Recording]) -> Iterator[Finding]:
    for one, other in itertools.combinations(recordings, 2):
        pairs = zip(one.samples, other.samples, strict=False)
        same = [own for own, theirs in pairs if (own.prompts, own.drawn) == (theirs.prompts, theirs.drawn)]
        if sum(each.surprise for each in same) > _NO_CHANCE:
            yield Finding("rollouts", _SAME_SAMPLES, same[0].location, same[0].source, "same samples")


def _same_completions(generations: list[Generation]) -> Iterator[Finding]:
    """An engine's completions of one prompt must differ, whether one rank asked for them or several."""
    makers: dict[tuple[object, ...], Generation] = {}
    for generation in generations:
        for each in (each for each in generation.completions if -sum(each.sampled) > _NO_CHANCE):
            if (key := (generation.number, *each.prompt, None, *each.tokens)) not in makers:
                makers[key] = generation
            elif makers[key] is generation:
                message = "the engine gives one prompt the same completion several times; its requests share a seed"
                yield _finding("same samples", message, generation.place)
            else:
                yield _finding("same samples", _SAME_SAMPLES, generation.engine_place)


def _with_used_numbers(generations: list[Generation], logs: list[PolicyLog]) -> list[list[Completion]]:
    """For each generation, the completions whose log-probabilities the loop has made a tensor of."""
    taken = {number for log in logs for number in log.numbers}
    return [[made for made in each.completions if made.reported and made.reported[0] in taken] for each in generations]


def _other_log_probabilities(generations: list[Generation], logs: list[PolicyLog]) -> Iterator[Finding]:
    for generation, used in zip(generations, _with_used_numbers(generations, logs), strict=True):
        gaps = (abs(told - true) for each in used for told, true in zip(each.reported, each.sampled, strict=True))
        if (gap := max(gaps, default=0.0)) > _ROUNDING:
            message = (
                f"the trainer is handed log-probabilities that are up to {gap:.2g} away from those that were sampled "
                'with; give the engine logprobs_mode="processed_logprobs"'
            )
            yield _finding("log-probabilities", message, generation.engine_place)


def _text(tokens: list[int]) -> str:
    """Tokens as a text, in which a run of them can be searched for."""
    return f",{','.join(map(str, tokens))},"


def _by_opening(generations: list[Generation]) -> dict[tuple[int, ...], tuple[Generation, Completion]]:
    """The completions that their first tokens tell from all others. Trainers cut and pad their ends."""
    found = collections.defaultdict(list)
    for generation, completion in ((each, completion) for each in generations for completion in each.completions):
        if len(set(opening := tuple(completion.tokens[:_DISTINCTIVE]))) == _DISTINCTIVE:
            found[opening].append((generation, completion))
    return {opening: pairs[0] for opening, pairs in found.items() if len(pairs) == 1}


def _are_untraced(generations: list[Generation], logs: list[PolicyLog]) -> bool:
    """Then the trainer has cut or rewritten them, and nothing shows whether they kept their prompts."""
    known = _by_opening([each for each in generations if each.engine_place])
    rows = [row for log in logs for row in log.rows]
    pieces = (tuple(row[start : start + _DISTINCTIVE]) for row in rows for start in range(len(row)))
    return bool(known and rows) and not any(piece in known for piece in pieces)


def _other_prompts(generations: list[Generation], logs: list[PolicyLog]) -> Iterator[Finding]:
    """A row is wrong only if it has another prompt of the run, since a trainer may rewrite or cut the right one."""
    known = _by_opening(generations)
    prompts = {_text(each.prompt) for _, each in known.values() if len(each.prompt) > 1}
    for rank, row in ((log.rank, row) for log in logs for row in log.rows):
        for start in range(1, len(row)):
            if found := known.get(tuple(row[start : start + _DISTINCTIVE])):
                before, (generation, completion) = _text(row[:start]), found
                own = _text(completion.prompt)
                if own not in before and any(other in before and other not in own for other in prompts):
                    message = "a completion is trained on after another prompt than the one that it was sampled for"
                    yield _finding("wrong prompt", message, generation.place, rank=rank)
                break


def _other_rewards(generations: list[Generation], logs: list[PolicyLog]) -> Iterator[Finding]:
    known = _by_opening(generations)
    advantages = {tuple(tokens[:_DISTINCTIVE]): value for log in logs for tokens, value in log.advantages}
    groups = collections.defaultdict(list)
    for scored in (scored for log in logs for scored in log.scored):
        if found := known.get(opening := tuple(scored.tokens[:_DISTINCTIVE])):
            groups[found[0].number, _text(found[1].prompt)].append((scored, advantages.get(opening)))
    sizes = collections.Counter((each.number, _text(made.prompt)) for each in generations for made in each.completions)
    usual = min(sizes.values(), default=0)
    for group in (group for key, group in groups.items() if sizes[key] == usual):  # a larger one is several groups
        for (one, its), (other, others) in itertools.permutations(group, 2):
            if one.prompt != other.prompt:
                message = "a reward function is given a completion with another prompt than it was sampled for"
                yield _finding("wrong reward", message, logs[0].reward_place)
            leads = [a - b for a, b in zip(one.rewards, other.rewards, strict=True) if a is not None and b is not None]
            is_better = len(leads) == len(one.rewards) and min(leads, default=-1) >= 0 and max(leads) > 10 * _ROUNDING
            if is_better and its is not None and others is not None and its < others:
                message = "of two completions of one prompt, the one with the higher reward has the lower advantage"
                yield _finding("wrong reward", message, logs[0].reward_place)
