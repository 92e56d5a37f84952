"""`pytest --samestep-gpus N`: the pytest that the user started only supervises, and a second one runs the tests.

The second one gets its devices as any command does, before a plugin or a `conftest.py` can have imported torch.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from samestep.errors import CannotRun, NoSuitablePython, UsageError
from samestep.records import codec
from samestep.records.job import RUN_FOLDER_VARIABLE, Job, RunFolder
from samestep.records.layout import MAX_GPUS
from samestep.scenario.sizes import bytes_in

if TYPE_CHECKING:
    from samestep.engine.options import Options
    from samestep.progress import Progress

_OPTIONS_WITH_PATHS = ("--samestep-python", "--samestep-with")


def gpu_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_GPUS:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to {MAX_GPUS}, not {text!r}")
    return int(text)


def gpu_size(text: str) -> str:
    try:
        bytes_in(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def needs_supervising(option: argparse.Namespace) -> bool:
    """Whether GPUs were asked for that this process does not have."""
    gpus, memory = option.samestep_gpus, option.samestep_gpu_memory
    if memory and not gpus:
        raise pytest.UsageError("--samestep-gpu-memory needs --samestep-gpus")
    if not gpus or option.help or option.version:
        return False
    job = RunFolder(Path(os.environ.get(RUN_FOLDER_VARIABLE, os.devnull))).job
    if job.exists():
        layout = codec.read(Job, job).layout
        if layout.gpus == gpus and (not memory or layout.gpu_memory == bytes_in(memory)):
            return False
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise pytest.UsageError(
            "--samestep-gpus cannot supervise one rank of a launch, and WORLD_SIZE says that this is one; "
            f"put `samestep exec --gpus {gpus} --` before the launcher instead"
        )
    return True


class SupervisingPlugin:
    """Runs the test session in a supervised process, in place of this one."""

    def __init__(self, option: argparse.Namespace, options: Options) -> None:
        self._gpus, self._memory = option.samestep_gpus, option.samestep_gpu_memory
        self._options = options

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        from samestep.engine.session import Session
        from samestep.engine.suites import run_suite
        from samestep.report.text import finding_rows, labelled

        if capture := config.pluginmanager.getplugin("capturemanager"):
            capture.stop_global_capturing()  # it holds standard input, which the suite's debugger needs
        call = config.invocation_params
        try:
            with Session(self._options, _show_progress) as session:
                result = run_suite(session, list(_joined(call.args)), call.dir, self._gpus, self._memory)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        except (CannotRun, NoSuitablePython) as error:
            _say(f"error: {error}")
            return pytest.ExitCode.INTERNAL_ERROR
        except KeyboardInterrupt:
            return pytest.ExitCode.INTERRUPTED
        for sentence in result.changed:
            _say(sentence)
        if result.exit_status is not None and result.exit_status < 128:
            return result.exit_status
        for finding in result.findings:
            print("", f"FAILED {finding.headline}", *labelled(finding_rows(finding)), sep="\n", file=sys.stderr)
        _say("pytest was stopped" if result.exit_status is None else f"pytest died with status {result.exit_status}")
        return result.exit_status or pytest.ExitCode.TESTS_FAILED


def _joined(arguments: Sequence[object]) -> Iterator[str]:
    """pytest looks for its config file beside any argument that is a path, before it knows our options."""
    words = map(str, arguments)
    for word in words:
        yield f"{word}={next(words, '')}" if word in _OPTIONS_WITH_PATHS else word


def _show_progress(progress: Progress) -> None:
    if progress.activity in ("building", "waiting"):
        _say(progress.text)


def _say(text: str) -> None:
    print(f"samestep: {text}", file=sys.stderr, flush=True)
