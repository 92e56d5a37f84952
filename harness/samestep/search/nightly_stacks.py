"""The stacks of a nightly run: the head, the base, and those on the way from one to the other."""

from __future__ import annotations

import dataclasses
import datetime
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.requirements import Requirement

from samestep.errors import UsageError
from samestep.scenario.requirements import overlay, package_name, requirement_url
from samestep.search.nightly_git import at_current_commit
from samestep.stacks.index import pip_sources
from samestep.stacks.provider import StackChoice
from samestep.stacks.recipe import DEFAULT, Recipe
from samestep.stacks.releases import newest_match

HEADS = ("pinned", "newest", "main")
UPSTREAM = tuple(
    f"{name} @ git+https://github.com/huggingface/{name}" for name in ("accelerate", "transformers", "peft", "trl")
)
#: Each library comes after those that it depends on, so that a partly upgraded stack can be installed.
_UPGRADE_ORDER = ("torch", "datasets", "bitsandbytes", "deepspeed", "accelerate", "transformers", "peft", "trl")


def base_stack(shared: StackChoice, own: StackChoice) -> StackChoice:
    """Return the stack that is known to be good. `shared` holds the choices that apply to the head too."""
    changes = own.over(shared.packages, None, shared.files)
    return _at_current_commits(_pinned(changes) if own == StackChoice() else changes)


def head_stack(name: str | None, shared: StackChoice, own: StackChoice, today: datetime.date) -> StackChoice:
    """Return one of `HEADS` with the user's changes. With no name, the head's own pins date it, as for `run`."""
    changes = own.over(shared.packages, None, shared.files)
    if name == "pinned":
        return _at_current_commits(_pinned(changes))
    if name is None and Recipe(own.packages).pins:
        return _at_current_commits(changes)
    # Without a date in its recipe, the stack of an earlier night would be reused.
    return _at_current_commits(changes.over(UPSTREAM if name == "main" else (), today))


def _pinned(changes: StackChoice) -> StackChoice:
    if changes == StackChoice() and not importlib.util.find_spec("trl"):
        return changes  # without a name, the head leaves a scenario's own pins in force
    return changes.over(DEFAULT.packages, DEFAULT.as_of)


def _at_current_commits(choice: StackChoice) -> StackChoice:
    return dataclasses.replace(choice, packages=tuple(map(at_current_commit, choice.packages)))


def _release_day(pin: Requirement) -> datetime.date | None:
    try:
        return newest_match(pin, pip_sources()).day
    except UsageError:  # it was installed, so it came from a folder of wheels, which has no dates
        return None


@dataclass(frozen=True)
class Side:
    """The base or the head: the stack that was asked for, and the packages that it installed."""

    choice: StackChoice
    packages: dict[str, str]

    @property
    def named(self) -> dict[str, str]:
        return {package_name(requirement): requirement for requirement in self.choice.packages}

    @property
    def day(self) -> datetime.date | None:
        if self.choice == StackChoice():
            return DEFAULT.as_of
        days = (_release_day(pin) for pin in Recipe(self.choice.packages).pins)
        return self.choice.as_of or max(filter(None, days), default=None)

    def version(self, name: str) -> str | None:
        """Return a package's version without a build's label, such as +cpu, which no release has."""
        return self.packages[name].partition("+")[0] if name in self.packages else None

    def pin(self, name: str) -> str | None:
        """The requirement that installs the package as it is here."""
        if requirement_url(self.named.get(name, "")):
            return self.named[name]
        return self.version(name) and f"{name}=={self.version(name)}"

    def pins(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(filter(None, map(self.pin, names)))


@dataclass(frozen=True)
class Upgrade:
    """An upgrade from a good stack to a bad one, in stages of one package each."""

    good: Side
    bad: Side
    #: The packages that are pinned at every stage. All others follow `day`.
    held: list[str]
    #: The packages that are upgraded, in order.
    moving: list[str]
    day: datetime.date | None

    def stage(self, moved: int) -> StackChoice:
        packages = overlay(self.good.pins(self.held), self.bad.pins(self.moving[:moved]))
        # A file's indexes are still needed, but its constraints would keep packages from moving.
        files = tuple(dataclasses.replace(file, constraints=()) for file in self.bad.choice.files)
        return StackChoice(packages, self.day, files=files)


def library_upgrade(base: Side, head: Side) -> Upgrade:
    """Return the upgrade of the libraries and of the packages that the user named.

    Even its first stage has the newer dependencies.
    """
    named = {*base.named, *head.named}
    libraries = [name for name in _UPGRADE_ORDER if name != "torch" or name in named]  # or else torch is pinned
    held = [name for name in (*sorted(named - {*_UPGRADE_ORDER}), *libraries) if name in head.packages]
    day = max(filter(None, (base.day, head.day)), default=None)
    return Upgrade(base, head, held, [name for name in held if base.pin(name) != head.pin(name)], day)


def dependency_upgrade(base: Side, later: Side, held: list[str]) -> Upgrade:
    """Return the upgrade of the dependencies. `later` has the base's libraries, and newer dependencies."""
    others = sorted({*later.packages} - {*held, "python"})
    return Upgrade(base, later, held, [name for name in others if base.pin(name) != later.pin(name)], base.day)
