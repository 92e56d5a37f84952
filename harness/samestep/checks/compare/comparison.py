"""Holding one run to what one process makes of the same weights and inputs.

A run is right if its gradient is that of the full batch, or a weighted mean of its parts: the gradients that one
process gets from each rank's batches alone. The parts are replayed only if the full batch does not settle it.
A script that declares its reference is held to that one alone.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Sequence

from samestep.checks.basis import Against, Basis, kind_of_replay
from samestep.checks.compare import declared, ranks
from samestep.checks.compare.differences import differences, largest_gap, same_loss, start_difference, update_difference
from samestep.checks.compare.least_squares import Fit, agree, fit
from samestep.checks.compare.numbers import StepNumbers, combination, numbers_of, whole_tensors
from samestep.checks.compare.replays import Reference, Replays, describe
from samestep.checks.compare.tensors import total_norm
from samestep.checks.compare.tolerances import tolerances_for
from samestep.checks.explain import inspecting, sides, stages
from samestep.checks.run import Evidence, FinishedRun, NotApplicable
from samestep.records.finding import Finding, Kind

#: A part whose weight is below this share of an equal one does not count.
_NO_WEIGHT = 1e-3
#: A loss with terms of two kinds, each weighed in its own way, leaves a residual below this, and fits nothing exactly.
_NEARLY = 0.05
_OF_PARTS = "the mean of the ranks' own batches"


class Comparison:
    def __init__(self, evidence: Evidence, replays: Replays, subject: FinishedRun) -> None:
        self._evidence, self._replays, self._subject = evidence, replays, subject
        self._steps = numbers_of(subject)
        self._tolerances = tolerances_for(subject.recording)

    def findings(self) -> list[Finding]:
        if fault := ranks.first_fault(self._subject):
            return [inspecting.own_fault(self._evidence, fault, self._subject.job)]
        if (
            self._subject.recording.peers
            and any(step.router_loss for step in self._steps)
            and not self._see_same_rows()
        ):
            raise NotApplicable(
                "a router is balanced over each rank's pieces of the rows, so no other run equals this one"
            )
        if self._replays.declared_kind:
            return self._against_declared()
        full = self._replays.full_batch(self._subject)
        parts = None if full and self._agrees_with(full.steps) else self._replays.parts(self._subject)
        if reference := full or (parts and parts[0]):
            self._evidence.compared = self._subject, reference.run
            self._evidence.alone = reference.run
            if findings := self._moved_although_frozen(reference):
                return findings
        if full and self._agrees_with(full.steps):
            return self._after_the_gradient([full], full.steps, describe(full.run))
        if parts and (settled := self._against_parts(parts, full)) is not None:
            return settled
        if full:
            return self._against_full_batch(full)
        if parts:
            raise NotApplicable(
                "each rank's loss depends on more than its own batches, and one batch of all their rows did not "
                f"work: {self._replays.obstacles[0]}; --reference names a command that takes one"
            )
        raise NotApplicable(
            f"the command does not run as one process: {self._replays.obstacles[0]}; --reference names one that does"
        )

    def _against_declared(self) -> list[Finding]:
        evidence, replays, subject = self._evidence, self._replays, self._subject
        if findings := declared.window_findings(evidence, replays, subject, self._tolerances):
            return findings
        reference = declared.reference_of(replays, subject)
        evidence.compared, name = (subject, reference.run), describe(reference.run)
        is_alone = len(reference.run.recordings) == 1
        evidence.alone = reference.run if is_alone else None
        if ranks.moved_although_frozen(subject, None) and (
            findings := self._moved_although_frozen(reference if is_alone else replays.first_part(subject))
        ):
            return findings
        # Weights that an earlier stage has trained are not meant to be the same in another mode.
        loaded = {} if subject.recording.trained_unannounced else whole_tensors(reference.run, "loaded", 0)
        rounding = evidence.run.recording.start_rounding
        if findings := start_difference(self._steps[0].trained_weights, loaded, rounding, "a plain run"):
            return self._explained(findings, [reference], reference.steps)
        self._tolerances = declared.with_measured_noise(replays, subject, reference, self._tolerances)
        findings = self._after_the_gradient([reference], reference.steps, name)
        return findings or declared.router_findings(evidence, replays, subject, self._tolerances)

    def _see_same_rows(self) -> bool:
        """Whether the ranks that compute one forward pass together each have its whole rows."""
        step = self._steps[0]
        return all(step.ranks[rank].rows == step.ranks[own[0]].rows for own in self._replays.replicas for rank in own)

    def _moved_although_frozen(self, alone: Reference | None) -> list[Finding]:
        finding = ranks.moved_although_frozen(self._subject, alone.run) if alone else None
        return [inspecting.own_fault(self._evidence, finding, self._subject.job)] if finding else []

    def _agrees_with(self, steps: Sequence[StepNumbers], own: Sequence[StepNumbers] = ()) -> bool:
        pairs = zip(own or self._steps, steps, strict=True)
        return all(agree(one.gradient, other.gradient, self._tolerances) for one, other in pairs)

    def _fits(self, steps: Sequence[StepNumbers], parts: list[Reference], quantity: str = "gradient") -> list[Fit]:
        by_step = zip(steps, *(part.steps for part in parts), strict=True)
        return [
            fit(getattr(own, quantity), [getattr(p, quantity) for p in each], self._tolerances)
            for own, *each in by_step
        ]

    def _mean_of(self, parts: list[Reference], fits: Sequence[Fit] = ()) -> list[StepNumbers]:
        """The parts as one run: with equal weights, or with those of `fits`."""
        weights = [each.weights for each in fits] or [[1 / len(parts)] * len(parts)] * len(self._steps)
        by_step = zip(self._steps, weights, *(part.steps for part in parts), strict=True)
        return [combination(each, shares, own) for own, shares, *each in by_step]

    def _against_parts(self, parts: list[Reference], full: Reference | None) -> list[Finding] | None:
        """Returns None where the parts cannot tell, since the ranks' losses depend on each other."""
        fits = self._fits(self._steps, parts)
        if not all(each.is_exact for each in fits):
            return self._with_residual(parts, full, max(each.residual for each in fits))
        telling = [(step, each) for step, each in zip(self._steps, fits, strict=True) if total_norm(step.gradient)]
        if off := next(
            ((s, each) for s, each in telling if abs(each.total - 1) > self._tolerances.gradient_norm), None
        ):
            return self._with_wrong_sum(parts, full, fits, *off)
        for step, each in telling:
            if (least := min(each.weights)) < _NO_WEIGHT / len(parts) and total_norm(
                parts[each.weights.index(least)].steps[step.number - 1].gradient
            ):
                rank = self._replays.replicas[each.weights.index(least)][0]
                return self._differing(
                    parts,
                    self._mean_of(parts),
                    f"rank {rank} counts for {_share(least)} instead of {1 / len(parts):.3g}",
                )
        if full and (self._edits_too_early(parts, full) or self._accumulates_wrongly(parts, full)):
            return self._differing([full], full.steps)
        if full:
            self._evidence.remarks.append(
                f"the gradient is a mean over the micro-batches, but is {largest_gap(self._steps, full.steps):.1%} "
                "away from that of one batch of all their rows: the loss is not a mean over rows, as with unequal "
                "token counts, batch norm or a sum"
            )
        return self._after_the_gradient(parts, self._mean_of(parts, fits), _OF_PARTS)

    def _with_wrong_sum(
        self, parts: list[Reference], full: Reference | None, fits: list[Fit], step: StepNumbers, found: Fit
    ) -> list[Finding]:
        count, world_size = len(parts), len(self._subject.recordings)
        if step.ranks[0].reduces_in_step:  # what such an optimizer makes of the ranks' gradients shows in its update
            scaled = self._replays.varied(parts[0].run.job, "replaying the update", gradient_factor=1 / found.total)
            if scaled and not update_difference(self._steps, numbers_of(scaled), self._tolerances, ""):
                self._note_basis(parts)
                return self._rate_findings(parts[0])
        if self._divides_by_constant_world_size(parts, found):
            self._evidence.notes.append(
                f"the script divides its gradient by {world_size} in one process too, so that constant was taken "
                "for its world size"
            )
            return self._after_the_gradient(parts, self._mean_of(parts, fits), _OF_PARTS)
        is_sum = all(each.denominator == 1 for each in step.ranks[0].micro_batches)
        if not full and is_sum and math.isclose(found.total, count, rel_tol=self._tolerances.gradient_norm):
            raise NotApplicable(
                "the gradient is the sum of the ranks' own, which is right only for a loss that is a sum, and one "
                f"batch of all their rows did not work: {self._replays.obstacles[0]}; --reference names one that does"
            )
        shares = list(map(_share, found.weights))
        words = f"the ranks count for {' and '.join(shares)}, which sum to {found.total:.3g} instead of 1"
        if len(set(shares)) == 1:
            words = f"each rank counts for {shares[0]} instead of {1 / count:.3g}"
        means = [dataclasses.replace(f, weights=[weight / (f.total or 1) for weight in f.weights]) for f in fits]
        findings = self._differing(
            parts, self._mean_of(parts, means if found.total else ()), words if count > 1 else None
        )
        constants = {divisor for each in parts[0].steps[0].ranks[0].micro_batches for divisor in each.divisors}
        if world_size in constants and math.isclose(found.total, world_size, rel_tol=self._tolerances.gradient_norm):
            hint = f"one process divides its loss by {world_size} too; if that stands for the world size, ask for it"
            return [dataclasses.replace(each, details=(*each.details, ("hint", hint))) for each in findings]
        return findings

    def _divides_by_constant_world_size(self, parts: list[Reference], found: Fit) -> bool:
        """The run has the mean of the gradients as backward leaves them, and it is one process that is off."""
        first, world_size = parts[0].steps[0], len(self._subject.recordings)
        scaled = {name: gradient * world_size for name, gradient in first.gradient.items()}
        # The same division could as well be meant for the accumulation.
        return (
            len(first.ranks[0].micro_batches) != world_size
            and math.isclose(found.total, world_size, rel_tol=self._tolerances.gradient_norm)
            and agree(scaled, first.local, self._tolerances)
        )

    def _edits_too_early(self, parts: list[Reference], full: Reference) -> bool:
        """The loss is a mean over rows, so what does not add up is the script's change to each rank's gradient."""
        return self._are_edited(parts) and self._is_mean(self._fits(full.steps, parts, "local"))

    def _are_edited(self, parts: list[Reference]) -> bool:
        """Whether the script does more to a gradient after the backward pass than to scale it."""
        steps = (step for part in parts for step in part.steps if step.local)
        return any(not fit(step.gradient, [step.local], self._tolerances).is_exact for step in steps)

    def _is_mean(self, fits: Sequence[Fit]) -> bool:
        return all(each.is_exact and abs(each.total - 1) <= self._tolerances.gradient_norm for each in fits)

    def _accumulates_wrongly(self, parts: list[Reference], full: Reference) -> bool:
        """Parts that keep the accumulation share its faults. It must give a mean, or the sum of a summed loss."""
        if not full.is_merged or self._is_mean(self._fits(full.steps, parts)):
            return False
        single = self._replays.first_micro_batch()
        losses = [each.loss for each in parts[0].steps[0].ranks[0].micro_batches]
        if not single or losses[0] is None or not (whole := numbers_of(single)[0].loss):
            raise NotApplicable(f"the accumulation could not be checked: {self._replays.obstacles[-1]}")
        is_mean = math.isclose(losses[0] * len(losses), whole, rel_tol=self._tolerances.loss)
        is_sum = math.isclose(
            sum(part.steps[0].loss for part in parts), full.steps[0].loss, rel_tol=self._tolerances.loss
        )
        return not is_mean and not (is_sum and math.isclose(losses[0], whole, rel_tol=self._tolerances.loss))

    def _with_residual(self, parts: list[Reference], full: Reference | None, residual: float) -> list[Finding] | None:
        is_same_forward = all(
            same_loss(own.losses[replica[-1]], alone.loss, self._tolerances)
            for replica, part in zip(self._replays.replicas, parts, strict=True)
            for own, alone in zip(self._steps, part.steps, strict=True)
        )
        full_fits = self._fits(full.steps, parts, "local" if self._are_edited(parts) else "gradient") if full else []
        if full and self._is_mean(full_fits):
            return self._differing([full], full.steps)
        if is_same_forward and not self._are_edited(parts):
            return self._differing(parts, self._mean_of(parts))
        if is_same_forward or (full and residual < min(_NEARLY, max(each.residual for each in full_fits))):
            why = (
                "the script changes gradients by code of its own" if is_same_forward else "its terms are weighed apart"
            )
            raise NotApplicable(
                f"the ranks agree, but the loss is not a mean over rows and {why}, so no run in one process equals "
                f"this one; its gradient is {residual:.2%} away from the nearest"
            )
        return None

    def _against_full_batch(self, full: Reference) -> list[Finding]:
        """The run differs from the full batch, and has no parts to speak for it. Rule out what else explains that."""
        gap, steps = (
            f"the gradient is {largest_gap(self._steps, full.steps):.1%} away from the full batch's",
            self._steps,
        )
        if (factors := self._equalizing_factors()) is not None:
            job = self._replays.same_ranks()
            again = self._replays.varied(
                job, "running the command again, with each term weighed alike", loss_factors=factors
            )
            if again and self._agrees_with(full.steps, numbers_of(again)):
                self._evidence.remarks.append(f"{gap}, since each micro-batch takes the mean over its own tokens")
                return self._after_the_gradient([full], full.steps, "", clipping=False)
        is_factor = all(
            fit(a.gradient, [b.gradient], self._tolerances).is_exact for a, b in zip(steps, full.steps, strict=True)
        )
        if not is_factor and any(self._subject.recordings[r].mixes_rows for r in range(len(self._subject.recordings))):
            raise NotApplicable(f"{gap}, but batch statistics or nn.DataParallel explain that as well as a fault would")
        control = None if is_factor else self._replays.control(full)
        if not is_factor and not (control and self._agrees_with(full.steps, numbers_of(control))):
            raise NotApplicable(
                f"{gap}, but it depends on the order of the rows, or on random numbers that stay on the CPU; draw "
                "those as tensors that go to the GPU, and move each tensor of a batch there by itself"
            )
        return self._differing([full], full.steps)

    def _equalizing_factors(self) -> list[list[list[float]]] | None:
        """Where micro-batches divide their losses by different counts, the factors that make them count alike."""
        counts = [[[each.denominator for each in rank.micro_batches] for rank in step.ranks] for step in self._steps]
        means = [statistics.fmean([count for rank in step for count in rank] or [1.0]) or 1.0 for step in counts]
        by_rank = [
            [[count / mean for count in step[rank]] for step, mean in zip(counts, means, strict=True)]
            for rank in range(len(self._subject.recordings))
        ]
        is_equal = all(math.isclose(factor, 1) for rank in by_rank for step in rank for factor in step)
        return None if is_equal else by_rank

    def _after_the_gradient(
        self, references: list[Reference], expected: list[StepNumbers], name: str, *, clipping: bool = True
    ) -> list[Finding]:
        """The gradient is right, which leaves its clipping, the learning rate and what the optimizer made of it."""
        first = references[0]
        self._note_basis(references)
        # A mean of parts can be clipped here only as torch clips by a norm.
        is_known = len(references) == 1 or all(
            step.ranks[0].clip_norm is not None or agree(step.applied, step.gradient, self._tolerances)
            for step in first.steps
        )
        losses = bool(self._replays.declared_kind)
        if (
            clipping
            and is_known
            and (found := differences(self._steps, expected, self._tolerances, name, losses=losses))
        ):
            return self._explained(found, references, expected)
        if findings := self._rate_findings(first):
            return findings
        if not self._has_other_optimizer(first) and (
            findings := update_difference(self._steps, first.steps, self._tolerances, describe(first.run))
        ):
            return self._explained(findings, references, expected)
        self._evidence.equal = first.run if expected is first.steps and clipping else None
        return []

    def _note_basis(self, references: list[Reference]) -> None:
        against = Against.PARTS if references[1:] else kind_of_replay(references[0].run.job)
        if self._evidence.settings.reference and not references[1:]:
            against = Against.REFERENCE_COMMAND
        ways = [*self._replays.plainer_by, *(["gradients only"] if self._has_other_optimizer(references[0]) else [])]
        self._evidence.held_to("parity", Basis(against, (1, len(self._steps)), tuple(ways)))

    def _has_other_optimizer(self, reference: Reference) -> bool:
        return self._subject.recording.config_sets_rate and not reference.run.recording.config_sets_rate

    def _differing(
        self, references: list[Reference], expected: list[StepNumbers], lead: str | None = None
    ) -> list[Finding]:
        name = describe(references[0].run) if len(references) == 1 else _OF_PARTS
        first, *others = differences(self._steps, expected, self._tolerances, name, losses=False)
        first = dataclasses.replace(first, message=f"{lead}: {first.message}") if lead else first
        return self._explained([first, *others], references, expected)

    def _explained(
        self, findings: list[Finding], references: list[Reference], steps: list[StepNumbers]
    ) -> list[Finding]:
        """`steps` are those of the one reference, or the mean of those that each replay one rank."""
        evidence, subject, tolerances = self._evidence, self._subject, self._tolerances
        self._note_basis(references)
        difference = inspecting.difference_in(findings, self._steps, steps, tolerances)
        side, words = sides.wrong_side(evidence, self._replays, subject, steps, difference)
        wrong = "this run", [self._replays.repeating(subject)]
        right = "the reference", [reference.run.job for reference in references]
        if side == "reference":
            wrong, right, name = right, wrong, describe(references[0].run)
            turned = differences(steps, self._steps, tolerances, "this run", losses=True) or findings
            findings = [dataclasses.replace(f, message=f"in the reference run ({name}): {f.message}") for f in turned]
            difference = inspecting.difference_in(findings, steps, self._steps, tolerances)
        difference = dataclasses.replace(difference, splits_modules=bool(subject.recording.peers))
        return stages.blamed(inspecting.between(evidence, findings, wrong, right, difference), side, words)

    def _rate_findings(self, reference: Reference) -> list[Finding]:
        """Scripts scale their rates and schedules by the world size on purpose, which is a note."""
        if self._has_other_optimizer(reference):
            self._evidence.remarks.append(
                "the learning rate and the update were not compared, since the DeepSpeed config sets them"
            )
            return []
        for step, expected in zip(self._steps, reference.steps, strict=True):
            own, other = step.ranks[0], expected.ranks[0]
            if not ranks.same_rates(own.learning_rates, other.learning_rates):
                message = (
                    f"the learning rate is {ranks.in_words(own.learning_rates)}, against "
                    f"{ranks.in_words(other.learning_rates)} in one process"
                )
                is_stepped_wrongly = own.scheduler_steps != other.scheduler_steps and not self._subject.recording.peers
                if is_stepped_wrongly:
                    message += (
                        f"; the scheduler was stepped {own.scheduler_steps} times instead of {other.scheduler_steps}"
                    )
                if is_stepped_wrongly or self._replays.declared_kind:
                    finding = Finding("parity", message, kind=Kind.LEARNING_RATE, step=step.number)
                    return self._explained([finding], [reference], reference.steps)
                self._evidence.notes.append(
                    f"{message} (step {step.number}), which is right if it is meant to follow the world size"
                )
                break
        return []


def _share(weight: float) -> str:
    return f"{round(weight, 6) + 0.0:.3g}"
