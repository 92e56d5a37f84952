"""Choosing the stack that a case or a command runs on."""

from __future__ import annotations

import datetime
import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from samestep.errors import CannotRun
from samestep.progress import Notify, Progress, ignore
from samestep.scenario.requirements import overlay, package_name
from samestep.stacks.build import ensure_built, is_built
from samestep.stacks.files import RequirementsFile
from samestep.stacks.index import Sources
from samestep.stacks.recipe import CORE, DEFAULT, FALLBACKS, Recipe
from samestep.stacks.stack import Stack, survey


@dataclass(frozen=True)
class StackChoice:
    """The stack that the user asked for. An empty choice is this environment if it has TRL, or else the default."""

    packages: tuple[str, ...] = ()
    as_of: datetime.date | None = None
    #: The Python of an environment to take as it is. It overrides the other fields.
    python: Path | None = None
    #: Whether a trainer that this stack lacks may run on a pinned stack that has it.
    may_fall_back: bool = True
    #: The requirements files that were given. Their packages are among `packages`, unless others replaced them.
    files: tuple[RequirementsFile, ...] = ()

    @property
    def loose_packages(self) -> list[str]:
        """The requirements that no requirements file lists."""
        listed = overlay((), (requirement for file in self.files for requirement in file.packages))
        return [requirement for requirement in self.packages if requirement not in listed]

    def over(
        self, packages: Sequence[str], as_of: datetime.date | None, files: Sequence[RequirementsFile] = ()
    ) -> StackChoice:
        """Return this choice laid over a scenario's own packages and date."""
        packages, as_of = overlay(packages, self.packages), self.as_of or as_of
        return replace(self, packages=packages, as_of=as_of, files=(*files, *self.files))


class NotBuilt(Exception):
    """A provider that may not build was asked for a stack that is missing. The text names the stack."""


class StackProvider:
    """Finds or builds each stack once, and remembers those that failed."""

    def __init__(self, notify: Notify = ignore, *, may_build: bool = True) -> None:
        self._notify = notify
        self._may_build = may_build
        self._known: dict[object, Stack | CannotRun] = {}
        self._lock = threading.Lock()

    def get(self, choice: StackChoice, needs: Sequence[str] = (), *, cuda: bool = False) -> Stack:
        """Return the chosen stack. `needs` are optional libraries, which a user's own environment may lack."""
        if choice.python:
            return self._existing(choice.python, f"the environment of {choice.python}")
        if not choice.packages and not choice.as_of and importlib.util.find_spec("trl"):
            return self._existing(Path(sys.executable), "the current environment")
        return self._built(choice, needs, cuda, DEFAULT, "the pinned default stack")

    def for_trainer(
        self, trainer: str, choice: StackChoice, needs: Sequence[str] = (), *, cuda: bool = False
    ) -> tuple[Stack, str | None]:
        """The chosen stack or, if its TRL lacks the trainer, a pinned one that has it, with a note that says so."""
        stack = self.get(choice, needs, cuda=cuda)
        is_lacking = trainer in FALLBACKS and "trl" in stack.packages and not stack.has_trl_trainer(trainer)
        if not is_lacking or not choice.may_fall_back:
            return stack, None
        pinned = FALLBACKS[trainer]
        kept = () if choice.python else tuple(item for item in choice.packages if package_name(item) != "trl")
        if any(item != package_name(item) for item in kept):
            kept += tuple(item for item in pinned.packages if package_name(item) == "trl")
        fallback = self._built(
            StackChoice(kept, files=choice.files), needs, cuda, pinned, f"the pinned {trainer} stack"
        )
        return fallback, (
            f"trl {stack.packages['trl']} has no {trainer} trainer; "
            f"ran on {fallback.description} (trl {fallback.packages['trl']})"
        )

    def _built(self, choice: StackChoice, needs: Sequence[str], cuda: bool, pinned: Recipe, name: str) -> Stack:
        described = Recipe(tuple(choice.loose_packages), choice.as_of).describe()
        choice = choice.over([item for file in choice.files for item in file.for_real_gpus if cuda], None)
        recipe = Recipe(choice.packages, choice.as_of, cuda)
        if not choice.as_of and all(item == package_name(item) != "torch" for item in choice.packages):
            recipe = replace(pinned, cuda=cuda).adding(*choice.packages)
        elif set(choice.packages) == set(pinned.packages) and not choice.as_of:
            recipe = replace(pinned, cuda=cuda)
        else:
            words = [*(file.path.name for file in choice.files), described]
            name = f"the stack of {' '.join(filter(None, words)) or 'the newest releases'}".replace("of as of", "as of")
            recipe = recipe.adding(*CORE, *needs)
        decided = {package_name(item) for item in recipe.packages if item != package_name(item)}
        limits = (item for file in choice.files for item in file.constraints if package_name(item) not in decided)
        sources = functools.reduce(Sources.adding, (file.sources for file in choice.files), Sources())
        recipe = replace(recipe, constraints=tuple(limits), sources=sources)
        if not self._may_build and not is_built(recipe):
            raise NotBuilt(name)
        return self._once(recipe, lambda: ensure_built(recipe, name, self._notify))

    def _existing(self, python: Path, description: str) -> Stack:
        return self._once(python, lambda: survey(python, description))

    def _once(self, key: object, find: Callable[[], Stack]) -> Stack:
        with self._lock:
            if key not in self._known:
                try:
                    stack = self._known[key] = find()
                    versions = ", ".join(f"{name} {version}" for name, version in stack.versions.items())
                    self._notify(Progress("detail", f"using {stack.description}: {versions}"))
                except CannotRun as error:
                    self._known[key] = error
            known = self._known[key]
        if isinstance(known, CannotRun):
            raise known
        return known
