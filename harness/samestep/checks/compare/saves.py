"""Holding what a run has saved against one process: one that saves the same files, or one that loads them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy

from samestep.checks import parity
from samestep.checks.basis import Against, Basis
from samestep.checks.compare.gaps import Gap
from samestep.checks.compare.replays import on_own_rows
from samestep.checks.compare.tensors import norm
from samestep.checks.compare.tolerances import tolerances_for
from samestep.checks.run import Evidence, FinishedRun, NotApplicable
from samestep.records.finding import Finding
from samestep.records.intent import LOGITS_FILE
from samestep.records.job import Job
from samestep.records.timeline import Entry, SavedTensor, name_words

#: A saved weight within the first share of its initial value has never moved, and one beyond the second surely has.
_UNMOVED, _MOVED = 2e-7, 1e-5


@dataclass
class _File:
    """The last save to one kind of path, with all the pieces into which it was cut."""

    entry: Entry
    path: str
    keys: set[str] = field(default_factory=set)
    weights: list[SavedTensor] = field(default_factory=list)

    def known_as(self, key: str) -> str:
        """A loader of safetensors takes names as they are. A script may strip what a wrapper adds in other files."""
        return key if self.path.endswith(".safetensors") else ".".join(name_words(key))


def against_one_process(evidence: Evidence) -> list[Finding]:
    """A script may leave weights out or save older ones on purpose, but then does so in one process too."""
    run = evidence.run
    doubtful = {kind: file for kind, file in _files(run).items() if _is_doubtful(file, run)}
    if not doubtful or run.failure or len(run.recordings) == 1:
        return []
    parity.find_reference(evidence)
    if not evidence.alone:
        return []
    evidence.tell("saving in one process")
    job = on_own_rows(evidence)
    alone = evidence.execute(replace(job, rehearsal=replace(job.rehearsal, to_its_end=True)))
    expected = _files(alone)
    if doubtful.keys() & expected.keys():
        evidence.held_to("export", Basis(Against.WEIGHTS), Basis(Against.ONE_PROCESS))
    for kind in sorted(doubtful.keys() & expected.keys()):
        file, entry = doubtful[kind], doubtful[kind].entry
        for name, words in _differences(file, run, expected[kind], alone):
            return [Finding("export", f"{file.path} {words}", entry.location, entry.source, name, stage="weights")]
    return []


def _files(run: FinishedRun) -> dict[str, _File]:
    files: dict[str, _File] = {}
    for entry, save in ((entry, entry.save) for entry in run.timeline.of("save") if entry.save and entry.save.shapes):
        kind = re.sub(r"-\d+-of-\d+|\d+", "", "/".join(Path(save.path).parts[-2:]))
        if kind not in files or files[kind].entry.step < entry.step:
            files[kind] = _File(entry, save.path)
        if files[kind].entry.step == entry.step:
            files[kind].keys |= save.shapes.keys()
            files[kind].weights += [tensor for tensor in save.tensors if tensor.is_trained]
    return {kind: file for kind, file in files.items() if file.weights or file.path.endswith(".safetensors")}


def _is_doubtful(file: _File, run: FinishedRun) -> bool:
    trained, saved = run.timeline.whole_weights(0, len(run.recordings)), {each.weight for each in file.weights}
    models = {name.partition(":")[0] for name in saved}
    lacks_some = not saved or any(name not in saved for name in trained if name.partition(":")[0] in models)
    is_wrapped = any(re.search(r"^module\.|_wrapped_module\.|_orig_mod\.", file.known_as(key)) for key in file.keys)
    return lacks_some or is_wrapped or any(distance <= _UNMOVED for distance in _movements(file, run).values())


def _movements(file: _File, run: FinishedRun) -> dict[str, float]:
    """Return by what share each saved tensor differs from its initial value.

    A weight that stood still while others of its model moved is left out. A whole model that stood still may be a copy
    that should have followed the training.
    """
    ranks = len(run.recordings) or 1  # a run that is made only for its saves writes no recording
    initial, trained = (run.timeline.whole_weights(step, ranks) for step in (0, file.entry.step))
    moving = {name.partition(":")[0] for name in trained.keys() & initial.keys() if norm(trained[name] - initial[name])}
    return {
        file.known_as(each.key): norm(numpy.array(each.digest) - start) / (norm(start) or 1.0)
        for each in file.weights
        if each.digest and each.weight in trained and (start := initial.get(each.weight)) is not None
        if norm(trained[each.weight] - start) > max(_MOVED, 4 * each.rounding) * norm(start)
        or each.weight.partition(":")[0] not in moving
    }


def _differences(file: _File, run: FinishedRun, expected: _File, alone: FinishedRun) -> Iterator[tuple[str, str]]:
    due = expected.keys if file.path.endswith(".safetensors") else {each.key for each in expected.weights}
    if lacking := sorted({file.known_as(key) for key in due} - {file.known_as(key) for key in file.keys}):
        others = f" and {len(lacking) - 1} more tensors" if lacking[1:] else ""
        yield "missing", f"lacks {lacking[0]}{others}, which one process saves there"
    moved = _movements(expected, alone)
    if stale := [
        key for key, share in _movements(file, run).items() if share <= _UNMOVED and moved.get(key, 0) > _MOVED
    ]:
        others = f" and {len(stale) - 1} more tensors" if stale[1:] else ""
        yield "untrained", f"holds {stale[0]}{others} as before training, where one process saves trained values"


def reloaded(evidence: Evidence) -> list[Finding]:
    """The model that a script says it exports must load in a fresh process, and give the trained model's logits."""
    run, folder = evidence.run, Path(evidence.run.intent.export or "")
    if not (folder / LOGITS_FILE).exists():
        raise NotApplicable("the run ended before it had saved its model")
    expected = numpy.load(folder / LOGITS_FILE).astype(float)
    job = Job(run.job.workload, run.job.layout.plain(1), 1, rehearsal=run.job.rehearsal)
    loaded = evidence.run_of(
        job.with_workload(task="reload", task_input={"folder": str(folder), "is_scorer": expected.shape[-1] == 1})
    )
    if failure := loaded.failure:
        message, details = f"what save_model wrote does not load: {failure.message}", (("its log", str(loaded.log)),)
        return [replace(failure, check="export", message=message, details=details, side="run", stage="weights")]
    logits = numpy.load(loaded.folder.output / LOGITS_FILE).astype(float)
    # An adapter that was trained in 16 bits is loaded in 32.
    share = max(tolerances_for(run.recording).gradient_norm, run.recording.weight_rounding)
    gap = Gap("logits", 1, norm(logits), norm(expected), norm(logits - expected), share * norm(expected))
    if gap.is_tolerated:
        return []
    message = (
        f"the reloaded model's logits have norm {gap.value:.7g}, against {gap.expected:.7g} in the trained model; "
        f"they differ by {gap.gap:.2g} and the tolerance is {gap.tolerance:.2g}"
    )
    saved = (("saved", str(folder)),)
    return [Finding("export", message, kind="logits", details=saved, numbers=gap.numbers, side="run", stage="weights")]
