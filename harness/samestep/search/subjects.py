"""What a search runs on each stack: a scenario's cases, or a command."""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import json
import os
import re
import subprocess
import sys
import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from samestep.engine.engine import Engine
from samestep.errors import CannotRun
from samestep.host.cache import cache_folder
from samestep.host.process import KeptProcess
from samestep.launch.gpus import real_gpus
from samestep.launch.supervisor import tail
from samestep.records.finding import Finding
from samestep.report.json_report import read_finding
from samestep.scenario.case import Case
from samestep.search.probe import Observation
from samestep.stacks.provider import StackChoice, StackProvider

#: What a command exits with to say that it cannot tell, as under `git bisect run`.
UNKNOWN_STATUS = 125
_RAISED = re.compile(r"^(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception))\b:? ?(.*)", re.MULTILINE)


class Subject(Protocol):
    @property
    def own_date(self) -> datetime.date | None:
        """A date that the subject itself asks for."""

    def identity(self) -> str:
        """Changes whenever an earlier observation may no longer hold."""

    def observe(self, stack: StackChoice, only: str | None = None, base: StackChoice | None = None) -> Observation:
        """`only` names one case. With `base`, numbers that differ from that stack's count as findings."""


class Cases:
    def __init__(self, engine: Engine, cases: Sequence[Case]) -> None:
        self._engine = engine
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
        return _digest([case.settings.model_dump_json() for case in self._cases], sorted(trainers | configs))

    def observe(self, stack: StackChoice, only: str | None = None, base: StackChoice | None = None) -> Observation:
        # A scenario that lists a bad and a good stack has cases that become one under the probe's pin.
        distinct: dict[object, Case] = {}
        for case in self._cases:
            if only in (None, case.id) and not case.settings.why_impossible():
                packages = frozenset(stack.over(case.settings.stack.packages, None).packages)
                distinct.setdefault((case.settings.model_dump_json(exclude={"stack"}), packages), case)
        if not distinct:
            return Observation(obstacle="every selected case is impossible")
        results = [self._engine.run(case, stack, base) for case in distinct.values()]
        telling = next((result for result in results if result.findings), results[0])
        return Observation(
            {result.case.id: result.findings for result in results if result.status in ("passed", "failed")},
            next((result.reason for result in results if result.status in ("error", "skipped")), None),
            telling.packages,
            telling.devices,
        )


class Command:
    """Runs under `samestep exec`. It fails with a finding, or with an exit status other than 0 and 125."""

    own_date = None

    def __init__(self, words: Sequence[str], gpus: int, devices: str, timeout: float, stacks: StackProvider) -> None:
        self._words = list(words)
        self._options = [f"--gpus={gpus}", f"--devices={devices}", f"--timeout={timeout}"]
        self._cuda = devices != "virtual" and len(real_gpus()) >= gpus
        self._stacks = stacks

    def identity(self) -> str:
        return _digest([str(Path.cwd()), *self._options, *self._words], [Path(word) for word in self._words])

    def observe(self, stack: StackChoice, only: str | None = None, base: StackChoice | None = None) -> Observation:
        try:
            needs = ["deepspeed"] if any("deepspeed" in word for word in self._words) else []
            built = self._stacks.get(stack, needs, cuda=self._cuda)
        except CannotRun as error:
            return Observation(obstacle=str(error))
        folder = cache_folder(f"runs/{uuid.uuid4().hex[:12]}")
        report, log = folder / "exec.json", folder / "command.log"
        options = [*self._options, f"--python={built.python}", f"--json={report}"]
        with log.open("wb") as output:
            command = [sys.executable, "-m", "samestep", "exec", *options, "--", *self._words]
            process = KeptProcess(command, os.environ, stdout=output, stderr=subprocess.STDOUT)
            try:
                status = process.popen.wait()
            finally:
                process.stop()
        if not report.exists():
            return Observation(obstacle=tail(log, 1), packages=built.packages)
        if status == UNKNOWN_STATUS:
            return Observation(obstacle=f"the command exited with {UNKNOWN_STATUS}", packages=built.packages)
        written = json.loads(report.read_text(encoding="utf-8"))
        findings = list(map(read_finding, written["findings"])) or ([_exit_finding(status, log)] if status else [])
        return Observation({"command": findings}, None, built.packages, written["devices"])


def _exit_finding(status: int, log: Path) -> Finding:
    """Every uncaught exception gives status 1, so its type is what tells one failure from another."""
    printed = _RAISED.findall(log.read_text(encoding="utf-8", errors="replace"))
    raised = [(name, text) for name, text in printed if name not in ("ChildFailedError", "CalledProcessError")]
    kind, text = raised[-1] if raised else (f"exit status {status}", "")
    return Finding("crash", f"{kind}: {text}".removesuffix(": "), kind=kind, details=(("log", str(log)),))


def _digest(texts: Sequence[str], files: Sequence[Path]) -> str:
    # os.path, because a command's word may be too long for pathlib to ask about.
    contents = [file.read_bytes() for file in files if os.path.isfile(file)]  # noqa: PTH113
    return hashlib.sha256(repr((texts, contents)).encode()).hexdigest()
