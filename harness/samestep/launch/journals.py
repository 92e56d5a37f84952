"""Following the journals of collectives while ranks write them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from samestep.launch import collectives
from samestep.launch.collectives import Journal
from samestep.records import codec
from samestep.records.collective import JOURNAL_SUFFIX, Collective, Member
from samestep.records.finding import Finding

#: Given one world's members, those that count as gone, by rank, each with how it ended if that is known.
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
        """What is wrong so far. Poll for the last time before killing ranks, or they count as having left."""
        self._read()
        exited = {
            name: departures([journal.member for journal in world.values()]) for name, world in self._worlds().items()
        }
        self._read()  # a rank's last lines may have come between the first reading and its exit
        findings = []
        for name, world in self._worlds().items():
            found = collectives.check(world, exited.get(name, {}))
            findings += found
            if not found:
                collectives.forget_settled(world)
        return findings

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
