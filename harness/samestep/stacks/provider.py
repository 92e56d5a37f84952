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

from packaging.requirements import Requirement

from samestep.errors import CannotRun, UsageError
from samestep.host.cache import cache_folder
from samestep.progress import Notify, Progress, ignore
from samestep.scenario.requirements import overlay, package_name, requirement_url
from samestep.stacks.build import ensure_built, is_built, with_own_needs
from samestep.stacks.files import RequirementsFile
from samestep.stacks.gpu_packages import BUILT_AGAINST_TORCH, needs_gpu
from samestep.stacks.index import Sources, pip_sources
from samestep.stacks.project import Project
from samestep.stacks.recipe import CORE, DEFAULT, FALLBACKS, IMPORTED_IF_PRESENT, Recipe
from samestep.stacks.releases import newest_release
from samestep.stacks.stack import LIBRARIES, Stack, survey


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
    #: The project that a command belongs to, if its requirements are among `files`.
    project: Project | None = None
    #: A command does not say which libraries it needs, so its stack gets all that fit.
    is_for_command: bool = False

    @property
    def is_this_environment(self) -> bool:
        return not (self.packages or self.as_of or self.python) and importlib.util.find_spec("trl") is not None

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
        if choice.is_this_environment:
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
        loose = choice.loose_packages
        for_gpus = [] if cuda else [item for item in loose if needs_gpu(package_name(item))]
        loose = [item for item in loose if item not in for_gpus]
        choice = replace(choice, packages=tuple(item for item in choice.packages if item not in for_gpus))
        choice = choice.over([item for file in choice.files for item in file.for_real_gpus if cuda], None)
        sources = functools.reduce(Sources.adding, (file.sources for file in choice.files), Sources())
        if choice.as_of or {*choice.packages} not in (set(), {*pinned.packages}):
            recipe = _recipe_of(choice, loose, needs, pinned, sources)
            words = [
                *(file.path.name for file in choice.files),
                *loose,
                f"as of {choice.as_of}" if choice.as_of else "",
            ]
            name = f"the stack of {' '.join(filter(None, words))}".replace("of as of", "as of")
        else:
            recipe = pinned
        decided = {package_name(item) for item in recipe.packages if item != package_name(item)}
        limits = (item for file in choice.files for item in file.constraints if package_name(item) not in decided)
        recipe = replace(recipe, cuda=cuda, constraints=tuple(limits), sources=sources)
        if not self._may_build and not is_built(recipe):
            raise NotBuilt(name)

        def build() -> Stack:
            stack, paths = ensure_built(recipe, name, self._notify), tuple(map(Path, recipe.import_paths))
            return replace(stack, named=tuple(map(package_name, loose)), import_paths=paths)

        stack = self._once(recipe, build)
        notes = [f"left out, because they need real GPUs: {', '.join(map(package_name, for_gpus))}"] if for_gpus else []
        return replace(stack, notes=(*stack.notes, *notes))

    def _existing(self, python: Path, description: str) -> Stack:
        return self._once(python, lambda: with_own_needs(survey(python, description), self._notify))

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


def _recipe_of(
    choice: StackChoice, loose: Sequence[str], needs: Sequence[str], pinned: Recipe, sources: Sources
) -> Recipe:
    """A choice that names no date and no release is the pinned stack with more packages, as far as those allow."""
    from_index = {item: Requirement(item) for item in loose if not requirement_url(item)}
    bare = {item: each.name for item, each in from_index.items() if not each.specifier and not each.marker}
    bare = {item: name for item, name in bare.items() if name not in ("torch", *BUILT_AGAINST_TORCH)}
    dating = choice.packages
    if choice.project:  # its ranges mean what they do to pip, and only the releases of libraries say when it was made
        dating = (*loose, *(item for item in dating if "==" in item and package_name(item) in LIBRARIES))
    recipe = Recipe(choice.packages, choice.as_of, import_paths=choice.project.import_paths if choice.project else ())
    wishes = [*CORE, *(IMPORTED_IF_PRESENT if choice.is_for_command else needs)]
    is_checkout = any(requirement_url(item) and package_name(item) in LIBRARIES for item in dating)
    if choice.as_of or Recipe(tuple(dating)).pins or is_checkout or "torch" in loose:
        recipe = replace(recipe, packages=overlay(needs, recipe.packages), newest=tuple(bare.values()))
    else:
        newest = (item + _from_newest(name, sources) for item, name in bare.items())
        recipe = replace(recipe, packages=overlay(recipe.packages, newest), not_before=pinned.as_of)
        releases = {package_name(item): item for item in pinned.packages}
        wishes = [releases[name] for name in (*CORE, *IMPORTED_IF_PRESENT)]
    decided = recipe.names - {item for item in recipe.packages if item not in loose}
    return replace(recipe, wishes=tuple(item for item in wishes if package_name(item) not in decided))


def _from_newest(name: str, sources: Sources) -> str:
    """Return the bound that asks for the newest release. Without a network, it is the last that was seen."""
    seen, sources = cache_folder("newest") / name, pip_sources().adding(sources)
    try:
        release = None if sources.no_index else newest_release(name, sources)
    except UsageError:  # it may come from a folder of wheels
        return ""
    except CannotRun:
        if seen.is_file():
            return seen.read_text(encoding="utf-8")
        raise
    seen.write_text(bound := f">={release.version}" if release else "", encoding="utf-8")
    return bound
