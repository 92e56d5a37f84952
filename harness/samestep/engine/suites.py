"""Running an ordinary pytest suite on GPUs, as an unaltered command."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import shutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from samestep.engine.results import CaseResult
from samestep.engine.session import Session
from samestep.errors import CannotRun, UsageError
from samestep.records.job import Command
from samestep.scenario.case import Case, unaltered_case
from samestep.scenario.requirements import overlay
from samestep.stacks.provider import StackChoice
from samestep.stacks.stack import Stack

_TEST_RUNNERS = ("pytest", "pytest-xdist")


def run_suite(
    session: Session, arguments: Sequence[str], folder: Path, gpus: int, gpu_memory: str | None
) -> CaseResult:
    """Run pytest with `arguments` in `folder`. It keeps this process's streams, and its exit status is the result's."""

    def case_of(words: Sequence[str]) -> Case:
        command = Command(tuple(words), str(folder), keeps_streams=True, keeps_variables=True)
        return unaltered_case(command, gpus, None, gpu_memory)

    choice = _with_pytest(session.options.stack)
    stack = session.target(case_of(arguments), choice).stack
    if missing := [name for name in ("pytest", "torch") if name not in stack.packages]:
        raise UsageError(f"{stack.description} lacks {' and '.join(missing)}, which the suite needs")
    with _forwarding_ctrl_c():
        result = session.run_case(case_of([*_pytest_of(stack), *arguments]), choice)
    if result.logs:
        shutil.rmtree(result.logs, ignore_errors=True)  # the output went to the terminal
    if result.status in ("error", "skipped"):
        raise CannotRun(result.reason)
    return result


def _with_pytest(choice: StackChoice) -> StackChoice:
    """A suite needs its own dependencies, so it stays in this environment if that has torch and no other was chosen."""
    if choice == StackChoice() and importlib.util.find_spec("torch"):
        return StackChoice(python=Path(sys.executable))
    return choice if choice.python else dataclasses.replace(choice, packages=overlay(_TEST_RUNNERS, choice.packages))


def _pytest_of(stack: Stack) -> list[str]:
    """Start pytest as it was started here, since only `python -m` makes the working directory importable."""
    script, was_run_as_module = stack.bin / "pytest", getattr(sys.modules["__main__"], "__spec__", None) is not None
    return [str(script)] if script.is_file() and not was_run_as_module else [str(stack.python), "-m", "pytest"]


@contextlib.contextmanager
def _forwarding_ctrl_c() -> Iterator[None]:
    """The first Ctrl-C goes to the suite, so that pytest writes its summary. A second one ends every process."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    strangers = psutil.Process().children()

    def forward(*signal_and_frame: object) -> None:
        signal.signal(signal.SIGINT, previous)
        for keeper in (child for child in psutil.Process().children() if child not in strangers):
            with contextlib.suppress(psutil.Error):
                for process in keeper.children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, forward)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
