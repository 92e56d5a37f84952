"""What a search runs on each stack: a scenario's cases, or a command."""

from __future__ import annotations

import dataclasses
import datetime
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from samestep.engine.results import not_checked_note
from samestep.engine.session import Session
from samestep.records.job import Command
from samestep.scenario.case import Case, unaltered_case
from samestep.scenario.settings import Settings
from samestep.search.probe import Observation
from samestep.stacks.provider import StackChoice

#: What a command exits with to say that it cannot tell, as under `git bisect run`.
UNKNOWN_STATUS = 125


class Subject(Protocol):
    """What a search runs on each stack."""

    @property
    def own_date(self) -> datetime.date | None:
        """A date that the subject itself asks for."""

    def identity(self) -> str | None:
        """Return a text that changes whenever an earlier observation may no longer hold.

        Users' own code has none, since nobody knows all that it reads.
        """

    def observe(self, stack: StackChoice, only: str | None = None, base: StackChoice | None = None) -> Observation:
        """Run on `stack`, all cases or `only` one. With a `base`, differences from its numbers are findings."""


class Cases:
    """The cases of a scenario, without its expectations."""

    def __init__(self, session: Session, cases: Sequence[Case]) -> None:
        self._session = session
        # A search asks what happens, whatever the scenario expects or compares itself with.
        uses = Counter(case.id for case in cases)
        self._cases = [
            dataclasses.replace(
                case, id=case.id if uses[case.id] == 1 else f"{case.file}::{case.id}", expectations=(), baseline=None
            )
            for case in cases
        ]

    @property
    def own_date(self) -> datetime.date | None:
        return next(filter(None, (case.settings.stack.as_of for case in self._cases)), None)

    def identity(self) -> str | None:
        settings = [case.settings for case in self._cases]
        if any(map(_reads_unknown_files, settings)):
            return None
        described = [(each.model_dump_json(), each.user_config) for each in settings]
        how = (self._session.options.devices, self._session.options.launcher)
        return repr((how, described, [case.compares for case in self._cases]))

    def observe(self, stack: StackChoice, only: str | None = None, base: StackChoice | None = None) -> Observation:
        # A scenario that lists a bad and a good stack has cases that become one under the probe's pin.
        distinct: dict[object, Case] = {}
        for case in self._cases:
            if only in (None, case.id) and not case.settings.why_impossible():
                packages = frozenset(stack.over(case.settings.stack.packages, None).packages)
                distinct.setdefault((case.settings.model_dump_json(exclude={"stack"}), packages), case)
        if not distinct:
            return Observation(obstacle="every selected case is impossible")
        results = [self._session.run_case(case, stack, base) for case in distinct.values()]
        telling = next((result for result in results if result.findings), results[0])
        return Observation(
            {result.case.id: result.findings for result in results if result.status not in ("error", "skipped")},
            next((result.reason for result in results if result.status in ("error", "skipped")), None),
            telling.packages,
            telling.devices,
            {
                name: not_checked_note(name, why)
                for result in results
                for name, why in result.not_checked.items()
                if result.status == "inconclusive" and name in result.needed
            },
        )


class UnalteredCommand:
    """A command that runs as under `samestep exec`. A finding fails it, and so does any status but 0 and 125."""

    own_date = None

    def __init__(self, session: Session, words: Sequence[str], gpus: int, timeout: float) -> None:
        self._session = session
        self._case = unaltered_case(Command(tuple(words), str(Path.cwd())), gpus, timeout)

    def identity(self) -> None:
        return None

    def observe(self, stack: StackChoice, only: str | None = None, base: StackChoice | None = None) -> Observation:
        result = self._session.run_case(self._case, stack)
        if result.status == "error":
            return Observation(obstacle=result.reason, packages=result.packages)
        if result.exit_status == UNKNOWN_STATUS and not result.findings:
            return Observation(obstacle=f"the command exited with {UNKNOWN_STATUS}", packages=result.packages)
        findings = result.findings
        if result.crash and not findings:
            # A release may reword an error, so its type alone is followed.
            kind = result.crash.kind.split()[0] if result.crash.source else f"exit status {result.exit_status}"
            findings = [dataclasses.replace(result.crash, kind=kind, details=(("log", str(result.logs)),))]
        return Observation({self._case.id: findings}, None, result.packages, result.devices)


def _reads_unknown_files(settings: Settings) -> bool:
    """Users' code, a path or a hub id can lead anywhere. A config file is known, because samestep reads it."""
    return settings.command is not None or "/" in settings.model_dump_json(exclude={"parallelism"})
