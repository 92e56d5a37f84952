"""The defaults that differ between two stacks, in the config classes that a run uses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from samestep.records.usage import Defaults


@dataclass(frozen=True)
class ChangedDefault:
    """An argument that both stacks have, with another default in each."""

    #: The name of the config class, such as `SFTConfig`.
    config: str
    name: str
    base: Any = None
    head: Any = None


@dataclass(frozen=True)
class RemovedArgument:
    """An argument that a config class takes on the base, and no longer on the head."""

    config: str
    name: str


@dataclass(frozen=True)
class ConfigChanges:
    """How the config classes in use differ between the base and the head."""

    changed_defaults: list[ChangedDefault] = field(default_factory=list)
    removed_arguments: list[RemovedArgument] = field(default_factory=list)

    @classmethod
    def between(cls, base: Defaults, head: Defaults) -> ConfigChanges:
        changes = cls()
        for key in sorted(base.keys() & head.keys()):
            config = key.rpartition(":")[2]
            for name, old in sorted(base[key].items()):
                if name not in head[key]:
                    changes.removed_arguments.append(RemovedArgument(config, name))
                elif old != head[key][name]:
                    changes.changed_defaults.append(ChangedDefault(config, name, old, head[key][name]))
        return changes

    @property
    def notes(self) -> list[str]:
        """One sentence for the changed defaults of each class, and one for its removed arguments."""
        lists: dict[str, list[str]] = {}
        for change in self.changed_defaults:
            heading = f"defaults of {change.config} changed"
            lists.setdefault(heading, []).append(f"{change.name} {change.base!r} -> {change.head!r}")
        for removed in self.removed_arguments:
            lists.setdefault(f"arguments of {removed.config} were removed", []).append(removed.name)
        return [f"{heading}: {', '.join(items)}" for heading, items in lists.items()]
