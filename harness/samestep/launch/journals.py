"""Following the journals of collectives while ranks write them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from samestep.launch import collectives
from samestep.launch.collectives import Journal
from samestep.records import codec
from samestep.records.collective import JOURNAL_SUFFIX, Collective, Member
from samestep.records.finding import Finding

#: A function from one world's members to the ranks that have left, each with how it ended if that is known.
Departures = Callable[[list[Member]], Mapping[int, str | None]]


def is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def ended_processes(members: list[Member]) -> dict[int, str | None]:
    return {member.rank: None for member in members if not is_running(member.pid)}


class LineReader:
    """Reads a file that other processes are still appending lines to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def new_lines(self) -> list[str]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole_lines) + len(newline)
        return whole_lines.decode().splitlines()


@dataclass(frozen=True)
class World:
    """The ranks that have joined one `init_process_group`, and their faults so far."""

    name: str
    members: list[Member]
    faults: list[Finding]


class JournalWatch:
    """Reads the journals in a folder as they grow, and holds the ranks of each world against each other."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._readers: dict[Path, LineReader] = {}
        self._journals: dict[Path, Journal] = {}

    @property
    def has_ranks(self) -> bool:
        return bool(self._journals)

    def poll(self, departures: Departures = ended_processes) -> list[Finding]:
        """Return the faults so far. Poll for the last time before killing ranks, or they count as having left."""
        return [fault for world in self.worlds(departures) for fault in world.faults]

    def worlds(self, departures: Departures) -> list[World]:
        self._read()
        exited = {
            name: departures([journal.member for journal in world.values()]) for name, world in self._worlds().items()
        }
        self._read()  # a rank's last lines may have come between the first reading and its exit
        worlds = []
        for name, world in self._worlds().items():
            found = collectives.check(world, exited.get(name, {}))
            worlds.append(World(name, [journal.member for journal in world.values()], found))
            if not found:
                collectives.forget_settled(world)
        return worlds

    def waits(self) -> dict[int, Collective]:
        """Return, by process id, the collective in which each rank waits for a peer."""
        self._read()
        return {
            world[rank].member.pid: call
            for world in self._worlds().values()
            for rank, call in collectives.unmatched_calls(world).items()
        }

    def forget(self, world: World) -> None:
        """Remove a world's journals, so that its faults are not found again."""
        for path in [path for path, journal in self._journals.items() if journal.member.world == world.name]:
            path.unlink(missing_ok=True)
            del self._journals[path], self._readers[path]

    def _worlds(self) -> dict[str, dict[int, Journal]]:
        worlds: dict[str, dict[int, Journal]] = {}
        for journal in self._journals.values():
            worlds.setdefault(journal.member.world, {})[journal.member.rank] = journal
        return worlds

    def _read(self) -> None:
        for path in sorted(self._folder.glob(f"*{JOURNAL_SUFFIX}")):
            for line in self._readers.setdefault(path, LineReader(path)).new_lines():
                if path in self._journals:
                    self._journals[path].add(codec.loads(Collective, line))
                else:
                    self._journals[path] = Journal(codec.loads(Member, line))
