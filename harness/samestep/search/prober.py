"""Running a search's subject on candidates, and remembering the outcomes until the search has finished."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

from samestep.errors import UsageError
from samestep.host.cache import cache_folder
from samestep.progress import Notify, Progress
from samestep.records import codec
from samestep.scenario.requirements import overlay, requirement_url
from samestep.search.candidates import Candidate, Line
from samestep.search.probe import Observation, Probe
from samestep.search.subjects import Subject
from samestep.stacks.provider import StackChoice

#: A function that is told of each probe, and of how many candidates were in question before it.
Listener = Callable[[Probe, int], None]


@dataclass
class _SavedSearch:
    observations: dict[str, Observation] = field(default_factory=dict)


class Prober:
    """Observes a subject on the candidates of a line. An interrupted search resumes if all its inputs are known."""

    def __init__(self, subject: Subject, line: Line, choice: StackChoice, notify: Notify, *, resume: bool) -> None:
        if choice.python:
            raise UsageError("a search builds a stack for each probe, so it cannot take --python")
        if choice.as_of and line.unit == "day":
            raise UsageError("a search over dates moves the date itself, so it cannot take --as-of")
        self._subject = subject
        self._choice = choice
        self._notify = notify
        self.line = line
        known = subject.identity()
        # A checkout or a branch beside the probed package may have moved on.
        self._can_resume = known is not None and not any(map(requirement_url, choice.packages))
        identity = (known, choice, line.package, [candidate.name for candidate in line.candidates])
        self._file = cache_folder("searches") / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.json"
        self._saved = _SavedSearch()
        with contextlib.suppress(
            OSError, ValueError, TypeError, KeyError, AttributeError
        ):  # the file is missing or damaged
            self._saved = codec.read(_SavedSearch, self._file) if resume and self._can_resume else self._saved
        if self._saved.observations:
            notify(
                Progress(
                    "searching", f"resuming after {len(self._saved.observations)} probes; --no-cache starts afresh"
                )
            )

    def observe(self, candidate: Candidate, only: str | None = None, base: Candidate | None = None) -> Observation:
        key = repr((candidate.name, only, base and base.name))
        if key in self._saved.observations:
            return self._saved.observations[key]
        self._notify(Progress("searching", f"probing {candidate.name}"))
        seen = self._subject.observe(self._stack(candidate), only, self._stack(base) if base else None)
        if not seen.obstacle:  # a failed download deserves another try
            self._saved.observations[key] = seen
            if self._can_resume:
                codec.write(self._file, self._saved)
        return seen

    def finish(self) -> None:
        self._file.unlink(missing_ok=True)

    def _stack(self, candidate: Candidate) -> StackChoice:
        users_date = None if self.line.unit == "day" else self._choice.as_of or self._subject.own_date
        return dataclasses.replace(
            self._choice,
            packages=overlay(self._choice.packages, candidate.requirements()),
            as_of=users_date or candidate.day,
            # The stack that stands in for a missing trainer has another TRL than the one being probed.
            may_fall_back=self.line.package not in (None, "trl"),
        )
