"""What a search runs on each stack: a scenario's cases, or a command."""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from samestep.engine.session import Session
from samestep.records.job import Command
from samestep.scenario.case import Case, unaltered_case
from samestep.search.probe import Observation
from samestep.stacks.provider import StackChoice

#: What a command exits with to say that it cannot tell, as under `git bisect run`.
UNKNOWN_STATUS = 125


class Subject(Protocol):
    """What a search runs on each stack."""

    @property
    def own_date(self) -> datetime.date | None:
        """A date that the subject itself asks for."""

    def identity(self) -> str:
        """Return a digest that changes whenever an earlier observation may no longer hold."""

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

    def identity(self) -> str:
        trainers = {Path(case.settings.trainer.rpartition(":")[0]) for case in self._cases}
        configs = {Path(case.settings.parallelism) for case in self._cases}
        scripts = {case.folder / word for case in self._cases for word in case.settings.command or ()}
        settings = [f"{case.settings.model_dump_json()} {case.compares}" for case in self._cases]
        return _digest(self._session, settings, sorted(trainers | configs | scripts))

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
            {result.case.id: result.findings for result in results if result.status in ("passed", "failed")},
            next((result.reason for result in results if result.status in ("error", "skipped")), None),
            telling.packages,
            telling.devices,
        )


class UnalteredCommand:
    """A command that runs as under `samestep exec`. A finding fails it, and so does any status but 0 and 125."""

    own_date = None

    def __init__(self, session: Session, words: Sequence[str], gpus: int, timeout: float) -> None:
        self._session = session
        self._words = list(words)
        self._case = unaltered_case(Command(tuple(words), str(Path.cwd())), gpus, timeout)

    def identity(self) -> str:
        return _digest(self._session, [repr(self._case)], [Path(word) for word in self._words])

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


def _digest(session: Session, texts: Sequence[str], files: Sequence[Path]) -> str:
    # os.path, because a command's word may be too long for pathlib to ask about.
    contents = [file.read_bytes() for file in files if os.path.isfile(file)]  # noqa: PTH113
    how = (session.options.devices, session.options.launcher)
    return hashlib.sha256(repr((how, texts, contents)).encode()).hexdigest()
