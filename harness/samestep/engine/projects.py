"""Finding the stack of a checked command from its project, and saying what its stack lacks."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from samestep.errors import CannotRun
from samestep.launch.environment import stack_environment
from samestep.records.finding import Finding
from samestep.scenario.requirements import local_path
from samestep.stacks import imports
from samestep.stacks.project import Project, find_project
from samestep.stacks.provider import StackChoice
from samestep.stacks.stack import Stack


def stack_for(
    words: Sequence[str], folder: Path, env: dict[str, str], choice: StackChoice, get: Callable[[StackChoice], Stack]
) -> tuple[StackChoice, Stack]:
    """Return the choice with its project's requirements, if the command needs those, and the stack.

    It needs them if they name a library under test, or if the stack without them lacks something.
    """
    is_decided = choice.python or choice.files or any(local_path(item) == folder for item in choice.packages)
    project = None if is_decided else find_project(folder)
    choices = [choice] if not (project and project.trains) or choice.is_this_environment else []
    if project and project.file:
        choices.append(replace(choice.over(project.file.packages, None, [project.file]), project=project))
    for each in choices:
        stack = get(each)
        found = imports.of_command(words, folder, stack)
        missing = found.missing(stack, _environment(stack, folder, env))
        is_own_program = "/" not in words[0] and project and words[0] in project.programs
        if not missing and not (is_own_program and not (stack.bin / words[0]).exists()):
            return each, stack
    if not missing:
        raise CannotRun(f"{words[0]} is a program of this project, which is not installed; add {_whole(project)}")
    if found.is_certain:
        raise CannotRun(_lacking(missing, stack, project))
    return each, stack


def why_import_failed(failure: Finding, words: Sequence[str], folder: Path, env: dict[str, str], stack: Stack) -> str:
    """Name every module that is missing, and not only the one at which the command ended."""
    scans = imports.of_command(words, folder, stack), imports.beside(failure.location or "", stack)
    missing = [name for scan in scans for name in scan.missing(stack, _environment(stack, folder, env))]
    if failure.error_type == "ModuleNotFoundError" and "." not in (name := failure.message.partition("'")[2][:-1]):
        missing[:0] = [name] if name.isidentifier() else []
    if missing:
        return _lacking(list(dict.fromkeys(missing)), stack, None if stack.import_paths else find_project(folder))
    where = f" at {failure.location}" if failure.location else ""
    return f"{failure.message}{where} in {stack.description}; {MISSING_PACKAGE_ADVICE}"


MISSING_PACKAGE_ADVICE = (
    "add the package with --with NAME (or --with . for your own), or test your own environment with --python PATH"
)


def _lacking(missing: list[str], stack: Stack, project: Project | None) -> str:
    advice = f"add {_whole(project)}, or else " if project and not project.file else ""
    reasons = "".join(f" ({note})" for note in stack.notes if note.partition(" ")[0] in missing)
    return (
        f"the command imports {', '.join(missing)}, which {stack.description} lacks{reasons}; "
        f"{advice}{imports.advice(missing)}, or test your own environment with --python PATH"
    )


def _whole(project: Project | None) -> str:
    assert project
    place = os.path.relpath(project.folder)
    return f"--with {place if place.startswith('.') else f'./{place}'}"


def _environment(stack: Stack, folder: Path, env: dict[str, str]) -> dict[str, str]:
    inherited = stack_environment(stack)
    own = [str(folder / entry) for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return inherited | {"PYTHONPATH": os.pathsep.join([*own, inherited["PYTHONPATH"]])}
