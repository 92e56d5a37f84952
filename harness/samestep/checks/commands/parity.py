"""Deciding whether a command trains on several GPUs what it would train on one."""

from __future__ import annotations

import dataclasses
import math

from samestep.checks.bounds import command_bounds
from samestep.checks.commands import ranks
from samestep.checks.commands.gaps import common_factor, first_difference, largest_gap, same_loss
from samestep.checks.commands.replays import Reference, Replays
from samestep.checks.commands.steps import StepNumbers, mean_of, numbers_of, recording_of
from samestep.checks.explain import commands as explaining
from samestep.checks.explain import stages
from samestep.checks.run import Evidence, FinishedRun, NothingToCompare
from samestep.records.finding import Finding, Stage

#: A 16-bit gradient that is further than this share from the fp32 one gets a 16-bit reference of its own.
_16_BIT_GAP = 0.15
#: Two sums of the same terms in fp32 are this near. A mean of means over unequal rows hardly ever is.
_SAME_LOSS = 1e-6


def check(evidence: Evidence) -> list[Finding]:
    run = evidence.run
    if fault := ranks.first_fault(run):
        return [explaining.own_fault(evidence, fault, run.job)]
    if obstacle := why_not_replayable(run):
        raise NothingToCompare(("the ranks agree and stay finite, but " if len(run.traces) > 1 else "") + obstacle)
    recording = recording_of(run)
    if len(run.traces) == 1 and len(recording.gpus) < 2 and recording.accumulation == 1 and not recording.is_sharded:
        raise NothingToCompare(
            "the command ran as one process on one device, so no run is plainer; start several ranks"
        )
    if recording.uses_16_bits and (findings := _check_in_fp32(evidence)) is not None:
        return findings
    replays = Replays(evidence, in_fp32=False)
    subject = replays.plain_pass() if recording.uses_dropout else run
    if subject is None:
        raise NothingToCompare(f"the command could not be run again without dropout: {replays.obstacles[-1]}")
    if recording.uses_dropout:
        evidence.changed.append("The numbers were compared in a further run without dropout.")
    return _Comparison(evidence, replays, subject).findings()


def why_not_replayable(run: FinishedRun) -> str | None:
    recording = recording_of(run)
    if recording.model_axis:
        return (
            f"the ranks split the model or its rows along the mesh axis {recording.model_axis!r}; check the same "
            "script with data parallelism alone"
        )
    if recording.samples:
        return (
            "the loop samples what it trains on, which no other run would draw alike; train on stored samples "
            "from a DataLoader to compare its gradients"
        )
    if not recording.passes:
        return (
            "the loop makes its own batches, so a reference cannot be given the same rows; take them from a "
            "torch DataLoader"
        )
    return None


def _check_in_fp32(evidence: Evidence) -> list[Finding] | None:
    """16 bits hide small faults. Returns None where the 16-bit run needs a reference of its own."""
    run, replays = evidence.run, Replays(evidence, in_fp32=True)
    subject = replays.plain_pass()
    if subject is None or recording_of(subject).uses_16_bits:
        why = replays.obstacles[-1] if replays.obstacles else "it casts to 16 bits by means of its own"
        evidence.notes.append(
            f"only faults that 16 bits show were looked for, since the script cannot run in fp32: {why}"
        )
        return None
    recording = recording_of(run)
    evidence.changed.append(
        f"The numbers were compared in a further run in fp32{', without dropout' * recording.uses_dropout}."
    )
    if findings := _Comparison(evidence, replays, subject).findings():
        return findings
    narrow, wide = numbers_of(run), numbers_of(subject)
    if recording.uses_dropout or [s.facts[0].inputs for s in narrow] != [s.facts[0].inputs for s in wide]:
        return []  # the two differ by their masks, or by steps that a loss scaler skipped
    # A script may clip a gradient that is still scaled, if it scales the limit too.
    gap = max(largest_gap(narrow, wide, part) for part in ("applied", "gradient")[: 2 - recording.scales_loss])
    if gap > 0.9 and recording.scales_loss:
        narrow = [dataclasses.replace(step, gradient=step.applied) for step in narrow]
        wide = [dataclasses.replace(step, gradient=step.applied) for step in wide]
        finding = first_difference(narrow, wide, command_bounds(uses_16_bits=True), "the same run without a loss scale")
        stage: Stage = "clipping" if finding and narrow[0].facts[0].clip_norm else "optimizer"
        return stages.blamed([stages.placed(finding, stage)], "run", "this run: fp32 needs no scale") if finding else []
    return None if gap > _16_BIT_GAP else []


class _Comparison:
    """Holds one run to its references, which are made only as they are needed.

    The first reference takes each step's rows as one batch. If that one differs, each rank's batches are replayed
    alone, which tells a loss that is not a mean over rows from a fault.
    """

    def __init__(self, evidence: Evidence, replays: Replays, subject: FinishedRun) -> None:
        self._evidence, self._replays, self._subject = evidence, replays, subject
        self._steps = numbers_of(subject)
        self._bounds = command_bounds(uses_16_bits=recording_of(subject).uses_16_bits)

    def findings(self) -> list[Finding]:
        if fault := ranks.first_fault(self._subject):
            return [explaining.own_fault(self._evidence, fault, self._subject.job)]
        findings = self._against_references(alone=True)
        if findings is None and len(self._subject.traces) > 1:
            findings = self._against_references(alone=False)
            if findings == []:
                raise NothingToCompare(
                    "the run agrees with a reference that keeps its ranks, but that cannot show a wrong factor of the "
                    f"world size; let the script run as one process, where {self._replays.obstacles[0]}"
                )
        if findings is not None:
            return findings
        raise NothingToCompare(
            f"no reference could be made: {self._replays.obstacles[0]}; the script must also run as one process"
        )

    def _against_references(self, *, alone: bool) -> list[Finding] | None:
        full = self._replays.full_batch(self._subject, alone=alone)
        difference = None
        if full:
            self._evidence.compared = self._subject, full.run
            difference = first_difference(self._steps, full.steps, self._bounds, _describe(full))
            if difference is None:
                return self._rate_findings(full)
            if self._is_wrong_factor(full, loosely=False):
                return self._explained(difference, [full], full.steps)
        each = self._replays.each_rank(self._subject, alone=alone)
        if each is None:
            if difference:
                raise NothingToCompare(
                    f"{difference.message}; but whether the loss is a mean over rows is unknown, since the ranks' "
                    f"batches could not be replayed apart: {self._replays.obstacles[-1]}"
                )
            return None
        split = [mean_of(alone, own) for own, *alone in zip(self._steps, *(one.steps for one in each), strict=True)]
        name = "the mean of the ranks' own batches"
        clipping = all(step.facts[0].clip_norm is not None for step in split) or not any(
            largest_gap([dataclasses.replace(s, gradient=s.applied) for s in r.steps], r.steps) for r in each
        )
        from_split = first_difference(self._steps, split, self._bounds, name, clipping=clipping)
        if from_split is None:
            if (
                full
                and difference
                and (self._is_wrong_factor(full, loosely=True) or self._edits_too_early(full, split))
            ):
                return self._explained(difference, [full], full.steps)
            self._note_agreement_with_split(full)
            return self._rate_findings(each[0])
        self._require_certainty(full, split)
        is_nearer_to_full = full and largest_gap(self._steps, full.steps) < 1.01 * largest_gap(self._steps, split)
        if full and difference and is_nearer_to_full and not common_factor(self._steps, split):
            return self._explained(difference, [full], full.steps)
        return self._explained(from_split, each, split)

    def _explained(self, finding: Finding, references: list[Reference], steps: list[StepNumbers]) -> list[Finding]:
        """`steps` are those of the one reference, or the mean of those that each replay one rank."""
        evidence, plain = self._evidence, references[0].arrangement
        again = self._replays.same_ranks() if self._subject is evidence.run else self._subject.job
        wrong = explaining.inspect_jobs(evidence, "this run", [again])
        right = explaining.inspect_jobs(evidence, "the reference", [reference.run.job for reference in references])
        found = stages.between(
            [finding], wrong, right, explaining.difference_in(finding, self._steps, steps, self._bounds)
        )
        if plain.alone:
            return stages.blamed(found, "run", "this run: one process is as plain as the script can run")
        return stages.blamed(found, "unknown", "unknown: the script cannot run in one process")

    def _is_wrong_factor(self, full: Reference, *, loosely: bool) -> bool:
        """The gradient is the full batch's times the accumulation or the world size, or divided by them."""
        factor = common_factor(self._steps, full.steps, loosely=loosely)
        if factor is None or not full.arrangement.alone:
            return False
        facts, epoch = self._steps[0].facts[0], recording_of(self._evidence.run).epoch
        # A sum that is divided by the configured batch size is a mean, which the reference's larger batch spoils.
        fixed = set(facts.divisors) & set(full.steps[0].facts[0].divisors)
        if (
            factor < 1
            and epoch
            and any(math.isclose(d / epoch.batch_size, round(d / epoch.batch_size) or 1, rel_tol=1e-6) for d in fixed)
        ):
            return False
        sizes = {len(self._subject.traces), facts.batches, len(self._subject.traces) * facts.batches} - {1}
        is_usual = any(math.isclose(max(factor, 1 / factor), size, rel_tol=0.25) for size in sizes)
        # Under a loss that compares rows with each other, the gradient alone may come near such a factor by chance.
        losses = self._steps[0].loss / (full.steps[0].loss or math.nan)
        return not loosely or (is_usual and math.isclose(losses, factor, rel_tol=0.25))

    def _edits_too_early(self, full: Reference, split: list[StepNumbers]) -> bool:
        """The loss is a mean over rows, so what does not add up is the script's change to each rank's gradient."""
        exact = dataclasses.replace(self._bounds, loss=_SAME_LOSS)
        is_mean = all(
            same_loss(own.loss, whole.loss, exact) for own, whole in zip(self._steps, full.steps, strict=True)
        )
        return is_mean and any(facts.edits_gradient for step in split for facts in step.facts)

    def _note_agreement_with_split(self, full: Reference | None) -> None:
        if full:
            self._evidence.notes.append(
                "the gradient is the mean over the micro-batches, but is "
                f"{largest_gap(self._steps, full.steps):.1%} away from that "
                "of one batch of all their rows: the loss is not a mean over rows, as with unequal token counts, batch "
                "norm or random draws"
            )
        else:
            self._evidence.notes.append(
                "the gradient was compared with the mean over the micro-batches alone; one batch of all "
                f"their rows did not work: {self._replays.obstacles[0]}"
            )

    def _require_certainty(self, full: Reference | None, split: list[StepNumbers]) -> None:
        """Neither reference agrees. Raises where something other than a fault could explain that."""
        pairs = list(zip(self._steps, split, strict=True))
        if any([f.inputs for f in own.facts] != [f.inputs for f in other.facts] for own, other in pairs):
            raise NothingToCompare(
                "the ranks make part of their input outside the DataLoader, so a reference cannot be given the same"
            )
        if common_factor(self._steps, split):
            return
        spread = largest_gap(split, full.steps) if full else math.inf
        gap = largest_gap(self._steps, full.steps if full else split)
        losses = [loss for own, other in pairs for loss in zip(own.losses, other.losses, strict=True)]
        is_split_forward = all(same_loss(*pair, self._bounds) for pair in losses)
        is_full_forward = full and all(
            same_loss(a.loss, b.loss, self._bounds) for a, b in zip(self._steps, full.steps, strict=True)
        )
        is_edited = any(facts.edits_gradient for step in split for facts in step.facts)
        if gap <= 2 * spread and not is_full_forward and (is_edited or not is_split_forward):
            why = (
                "the script changes gradients by code of its own"
                if is_split_forward
                else "each rank's loss depends on the others"
            )
            raise NothingToCompare(
                f"the ranks agree, but the loss is not a mean over rows and {why}, so no reference equals this run; "
                f"its gradient is {gap:.1%} away from the nearest"
            )

    def _rate_findings(self, reference: Reference) -> list[Finding]:
        """Scripts scale their rates and schedules by the world size on purpose, which is a note."""
        recording = recording_of(self._subject)
        if recording.config_sets_rate and reference.arrangement.unsharded:
            self._evidence.notes.append("the learning rate was not compared, since the DeepSpeed config sets it")
            return []
        for step, expected in zip(self._steps, reference.steps, strict=True):
            own, other = step.facts[0], expected.facts[0]
            if not ranks.same_rates(own.learning_rates, other.learning_rates):
                message = (
                    f"the learning rate is {ranks.in_words(own.learning_rates)}, against "
                    f"{ranks.in_words(other.learning_rates)} in one process"
                )
                if own.scheduler_steps != other.scheduler_steps:
                    message += (
                        f"; the scheduler was stepped {own.scheduler_steps} times instead of {other.scheduler_steps}"
                    )
                    finding = Finding("parity", message, kind="learning rate", step=step.number)
                    return self._explained(finding, [reference], reference.steps)
                self._evidence.notes.append(
                    f"{message} (step {step.number}), which is right if it is meant to follow the world size"
                )
                break
        return []


def _describe(reference: Reference) -> str:
    if not reference.arrangement.alone:
        return "a run that gives every rank all the rows"
    return "one process with each step's rows as one batch" if reference.arrangement.merged else "one process"
