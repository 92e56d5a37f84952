"""Storing what is sampled, and giving it back in a replay. An engine may run in another process than the ranks."""

from __future__ import annotations

import collections
import functools
import hashlib
import itertools
import time
import uuid
from pathlib import Path
from typing import Any, ClassVar

import safetensors.numpy

from samestep.records import codec, rollouts
from samestep.records.job import Job
from samestep.records.rollouts import Completion, Generation, Place
from samestep.virtual.core import sites

#: A long run is judged by its first updates and generations.
MOST_VERSIONS, _MOST_GENERATIONS = 16, 200


class Generations:
    """The generations of one process."""

    #: None in a process that has no observer.
    current: ClassVar[Generations | None] = None

    def __init__(self, job: Job, recording: Path) -> None:
        self.folder = rollouts.folder_in(recording)
        self.is_storing = job.source is None
        #: A made-up model would never end a completion by itself.
        self.has_made_up_models = not getattr(job.workload, "full_size", False)
        self._replay = job.replay
        self._stored: set[str] = set()
        self._count = 0

    def add(self, ranks: list[int], **facts: Any) -> None:
        self._count += 1
        if self.is_storing and self._count <= _MOST_GENERATIONS:
            self.folder.mkdir(exist_ok=True)
            generation = Generation(time.time(), ranks, self._count, facts.pop("place", None) or here(), **facts)
            codec.write(self.folder / f"generation-{uuid.uuid4().hex}.json", generation)

    def store_weights(self, sketches: dict[str, Any], name: str | None = None) -> str:
        """Return the name of their file, which by default follows from their values."""
        content = safetensors.numpy.save(sketches)
        name = name or hashlib.blake2b(content, digest_size=12).hexdigest()
        if self.is_storing and name not in self._stored and len(self._stored) < 4 * MOST_VERSIONS:
            self._stored.add(name)
            self.folder.mkdir(exist_ok=True)
            (draft := self.folder / uuid.uuid4().hex).write_bytes(content)
            draft.replace(self.folder / f"{name}.safetensors")
        return name

    def recorded(self, prompt: list[int], rank: int, padding: int | None) -> Completion | None:
        """In a replay, return the next completion that the prompt had on the ranks which this one stands for."""
        queue = self._queues(rank, padding).get(_unpadded(prompt, padding)) if self._replay else None
        return queue.popleft() if queue else None

    @functools.cache  # noqa: B019 - there is one for the life of the process
    def _queues(self, rank: int, padding: int | None) -> dict[tuple[int, ...], collections.deque[Completion]]:
        assert self._replay
        dealing, own = self._replay.dealing, {self._replay.ranks[rank] if self._replay.ranks else rank}
        if dealing:
            own = {each for turn in dealing.turns for replica in turn for each in dealing.replicas[replica]}
        queues: dict[tuple[int, ...], collections.deque[Completion]] = collections.defaultdict(collections.deque)
        for generation in rollouts.read_generations(Path(self._replay.source)):
            if generation.engine_place and (not generation.ranks or own & {*generation.ranks}):
                for completion in generation.completions:
                    queues[_unpadded(completion.prompt, padding)].append(completion)
        return queues


def _unpadded(prompt: list[int], padding: int | None) -> tuple[int, ...]:
    """A trainer may leave some padding in a prompt, and a replay pads its batch to another width."""
    return tuple(itertools.dropwhile(lambda token: token == padding, prompt))


def here() -> Place:
    """The line of the script or the library on whose behalf samestep is working."""
    site = sites.caller()
    return sites.site_location(site), sites.site_source(site)
