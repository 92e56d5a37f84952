"""The map of which module sat on which device."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

#: One rank's device for each module of each role.
Placement = dict[str, dict[str, str]]
_NUMBERED = re.compile(r"(.*\.)(\d{1,9})")
#: Fewer layers in a row than this are named one by one.
_SHORTEST_RANGE = 4


@dataclass(frozen=True)
class Module:
    """A module of a model, as listed under one device."""

    name: str
    #: Parts of the module are on other devices too.
    is_split: bool


@dataclass(frozen=True)
class DeviceRow:
    """Where the modules of one model sat in one rank."""

    rank: int
    role: str
    #: The modules on each device.
    modules: dict[str, list[Module]]


@dataclass(frozen=True)
class DeviceMap:
    """A table with a column for each device, and a row for each rank and model."""

    devices: list[str]
    rows: list[DeviceRow]

    @property
    def has_split_module(self) -> bool:
        return any(module.is_split for row in self.rows for modules in row.modules.values() for module in modules)


def device_map(ranks: Sequence[Placement]) -> DeviceMap | None:
    rows = [
        DeviceRow(rank, role, _by_device(modules))
        for rank, roles in enumerate(ranks)
        for role, modules in roles.items()
        if modules
    ]
    # By length first, so that cpu leads and cuda:10 follows cuda:9.
    devices = sorted({device for row in rows for device in row.modules}, key=lambda device: (len(device), device))
    return DeviceMap(devices, rows) if rows else None


def _by_device(modules: dict[str, str]) -> dict[str, list[Module]]:
    placed: dict[str, list[Module]] = {}
    for name, place in _with_ranges(modules):
        for device in place.split("+"):
            placed.setdefault(device, []).append(Module(name, "+" in place))
    return placed


def _with_ranges(modules: dict[str, str]) -> list[tuple[str, str]]:
    """Return each module's name and devices, with consecutive layers on the same devices under one name."""
    groups: list[tuple[list[str], str]] = []
    for name, place in modules.items():
        if groups and groups[-1][1] == place and name == _successor(groups[-1][0][-1]):
            groups[-1][0].append(name)
        else:
            groups.append(([name], place))
    return [
        (name, place)
        for names, place in groups
        for name in (names if len(names) < _SHORTEST_RANGE else [f"{names[0]}-{names[-1].rpartition('.')[2]}"])
    ]


def _successor(name: str) -> str | None:
    match = _NUMBERED.fullmatch(name)
    return f"{match[1]}{int(match[2]) + 1}" if match else None
