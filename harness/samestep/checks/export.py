"""`export`: what `save_model` wrote loads in one process, and gives the logits that the trained model gave."""

from __future__ import annotations

import dataclasses

from samestep.checks.bounds import bounds_for
from samestep.checks.commands import saves
from samestep.checks.gaps import Gap, norm
from samestep.checks.run import Evidence, FinishedRun
from samestep.records.finding import Finding

check_command = saves.check


def check(evidence: Evidence) -> list[Finding]:
    job = evidence.run.job.with_settings(steps=1, epochs=None)
    saved = evidence.run_of(dataclasses.replace(job, task="export"))
    if saved.failure:
        return [_ended(saved, "while saving")]
    (expected,) = saved.tensors("logits", 0).values()
    source = {"folder": str(saved.folder.output), "is_scorer": expected.shape[-1] == 1}
    reloaded = evidence.run_of(dataclasses.replace(job.in_one_process(), task="reload", task_input=source))
    if reloaded.failure:
        unloadable = _ended(reloaded, "what save_model wrote does not load")
        return [dataclasses.replace(unloadable, side="run", stage="weights")]
    (logits,) = reloaded.tensors("logits", 0).values()
    # An adapter that was trained in 16 bits is loaded in 32.
    share = max(bounds_for(job).gradient_norm, saved.traces[0].weight_rounding)
    gap = Gap("logits", 1, norm(logits), norm(expected), norm(logits - expected), share * norm(expected))
    if gap.is_within_bound:
        return []
    message = (
        f"the reloaded model's logits have norm {gap.value:.7g}, against {gap.expected:.7g} in the trained model; "
        f"they differ by {gap.gap:.2g} and the bound is {gap.bound:.2g}"
    )
    details = (("saved", str(saved.folder.output)),)
    return [
        Finding("export", message, kind="logits", details=details, numbers=gap.numbers, side="run", stage="weights")
    ]


def _ended(run: FinishedRun, when: str) -> Finding:
    assert run.failure
    details = (*run.failure.details, ("its log", str(run.folder.path)))
    return dataclasses.replace(run.failure, check="export", message=f"{when}: {run.failure.message}", details=details)
