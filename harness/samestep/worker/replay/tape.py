"""Storing the inputs of each rank's steps, and giving them to a replay: as they were, joined, or in turn."""

from __future__ import annotations

import collections
import pickle
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from samestep.records.replay import Dealing, Replay
from samestep.worker.observe import rows

#: A tensor is moved to a GPU, drawn there, or picked from data that lies there. A step also begins in a random state.
Kind = Literal["move", "draw", "pick", "state"]
#: One input may be a whole data set, and an evaluation may have thousands. A replay keeps its own for those.
_MOST_BYTES_IN_ONE = 64 << 20
_MOST_BYTES_WITHOUT_GRADIENTS = 128 << 20


class Key(NamedTuple):
    """When and where an input entered. Each call stack counts apart, so one rank's evaluation shifts nothing."""

    kind: Kind
    step: int
    #: The number of backward passes that the step had had.
    micro_batch: int
    #: The number of the call of `generate` that made it, or 0.
    generation: int
    stack: tuple[int, ...]
    with_gradients: bool


class Unjoinable(Exception):
    """The ranks' inputs do not make one batch. The replay ends, and another kind is tried."""

    def __init__(self) -> None:
        super().__init__("the ranks' own batches do not fit together")


class TapeWriter:
    def __init__(self) -> None:
        self.is_storing = True
        self._inputs: list[tuple[Key, Any]] = []
        self._bytes_without_gradients = 0
        self._sampled_rows: int | None = None

    def exchange(self, key: Key, name: str, tensor: Any, *, is_in_module: bool) -> Any:
        self._bytes_without_gradients += 0 if key.with_gradients or key.generation else tensor.nbytes
        has_room = key.with_gradients or key.generation or self._bytes_without_gradients < _MOST_BYTES_WITHOUT_GRADIENTS
        if name == "multinomial":
            self._sampled_rows = len(tensor)
        if self.is_storing:
            is_kept = has_room and tensor.nbytes < _MOST_BYTES_IN_ONE
            self._inputs.append((key, rows.pack(tensor.to("cpu")) if is_kept else None))
        return tensor

    def begin_step(self, step: int) -> None:
        if self.is_storing:
            self._inputs.append((Key("state", step, 0, 0, (0,), True), rows.random_state()))

    def save(self, folder: Path, rank: int) -> None:
        (folder / f"inputs-{rank}").write_bytes(pickle.dumps((self._inputs, self._sampled_rows)))


class _Tape:
    """The inputs of one rank."""

    def __init__(self, file: Path, *, by_line: bool) -> None:
        """`by_line` lists each line's inputs over all steps and call stacks, as a loop that fetches ahead needs."""
        self.inputs: dict[Any, list[Any]] = collections.defaultdict(list)
        self.stacks: dict[int, dict[tuple[int, ...], None]] = collections.defaultdict(dict)
        counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self.sampled_rows: int | None
        inputs, self.sampled_rows = pickle.loads(file.read_bytes()) if file.exists() else ((), None)
        for key, stored in inputs:
            self.inputs[_line_of(key) if by_line and key.kind != "state" else key].append(stored)
            self.stacks[key.stack[0]][key.stack] = None
            counts[_line_of(key), key.step, key.micro_batch] += 1
        #: How many inputs each line gives for one micro-batch, such as the tokens and their labels.
        self.periods = {line: count for (line, _, _), count in sorted(counts.items(), key=lambda item: -item[1])}

    def nearest(self, key: Key) -> Key:
        """One process may reach a line by other calls than a rank did."""

        def shared(stack: tuple[int, ...]) -> tuple[int, bool]:
            alike = [own == other for own, other in zip(key.stack, stack, strict=False)]
            return [*alike, False].index(False), key._replace(stack=stack) in self.inputs

        return key._replace(stack=max(self.stacks.get(key.stack[0], [key.stack]), key=shared))


class TapeReader:
    def __init__(self, replay: Replay, rank: int) -> None:
        """With a loader, an input can only be replaced by one of its own shape, since the batch has decided that."""
        self._dealing = dealing = replay.dealing or Dealing([[replay.ranks[rank] if replay.ranks else rank]], [[0]])
        self._only_draws, self._has_loader, self._shifts = not replay.feeds, any(replay.feeds), replay.sample_shifts
        folder = Path(replay.source)
        self._in_turn = len(dealing.turns) > 1
        ranks = {rank for turn in dealing.turns for replica in turn for rank in dealing.replicas[replica]}
        self._tapes = {rank: _Tape(folder / f"inputs-{rank}", by_line=self._in_turn) for rank in ranks}
        self._counts: collections.Counter[Any] = collections.Counter()

    def begin_step(self, step: int) -> None:
        """One rank's step is replayed exactly, also in what it draws on the CPU."""
        if not self._dealing.joins and not self._in_turn and not self._has_loader:
            tape = self._tapes[self._dealing.replicas[self._dealing.turns[0][0]][0]]
            for state in tape.inputs.get(Key("state", step, 0, 0, (0,), True), ()):
                rows.set_random_state(state)

    def exchange(self, key: Key, name: str, own: Any, *, is_in_module: bool) -> Any:
        place = _line_of(key) if self._in_turn else key
        period = next(iter(self._tapes.values())).periods.get(place, 1)
        micro_batch, offset = divmod(self._counts[place], period)
        round_, turn = divmod(micro_batch, len(self._dealing.turns))
        position = round_ * period + offset
        self._counts[place] += 1
        if (self._only_draws and key.kind != "draw") or (name == "randperm" and self._dealing.joins):
            return own  # the permutations of parts make no permutation of the whole
        tensors = []
        for replica in self._dealing.turns[turn]:
            shift = self._shifts[self._dealing.replicas[replica][0]] if self._shifts and name == "multinomial" else 0
            for stored in self._stored(replica, key, position):
                if stored is None:
                    return own
                tensors.append(rows.unpack(stored).roll(shift, 0) if shift else rows.unpack(stored))
        is_sized = self._has_loader or is_in_module or name == "multinomial"
        recorded = self._joined(tensors, own, is_sized=is_sized, is_drawn=key.kind == "draw")
        if recorded is not None and recorded.shape != own.shape and name.endswith("_"):
            raise Unjoinable
        if recorded is None:
            return own
        return own.copy_(recorded) if name.endswith("_") else recorded.to(own.device, own.dtype)

    def _stored(self, replica: int, key: Key, position: int) -> list[bytes | None]:
        """The input of the replica's first rank that has it. If micro-batches are merged, there is one for each."""
        for tape in (self._tapes[rank] for rank in self._dealing.replicas[replica]):
            nearest = tape.nearest(key)
            lists = [tape.inputs.get(_line_of(key) if self._in_turn else nearest, [])]
            while self._dealing.is_merged and (more := nearest._replace(micro_batch=len(lists))) in tape.inputs:
                lists.append(tape.inputs[more])
            # Where completions are joined, those of one rank may have ended, and whatever they draw is ignored.
            if all(position < len(each) or (each and key.generation) for each in lists):
                return [each[min(position, len(each) - 1)] for each in lists]
        return [None]

    def _joined(self, tensors: list[Any], own: Any, *, is_sized: bool, is_drawn: bool) -> Any:
        """An input that `is_sized` has the shape that its batch needs. Any other is the batch, and may take any."""
        first = tensors[0]
        is_stackable = first.dim() and all(each.shape[1:] == first.shape[1:] for each in tensors)
        if is_stackable and (joined := torch.cat(tensors)).shape == own.shape:
            # The same rows in another order were made from the loader's batch, as by `cat([queries, keys])`.
            is_derived = is_sized and sorted(rows.row_fingerprints(own)) == sorted(rows.row_fingerprints(joined))
            return None if is_derived and not is_drawn else joined
        # What all ranks have alike is a constant, unless it is the prompts that each of them completes in its own way.
        is_prompts = not is_sized and first.shape[:1] == (next(iter(self._tapes.values())).sampled_rows,)
        if not is_prompts and all(each.shape == first.shape and each.equal(first) for each in tensors):
            is_free = len(tensors) == 1 and not is_sized and first.dim() == own.dim()
            return first if first.shape == own.shape or is_free else None
        if is_sized or not first.dim():
            return None
        if not is_stackable:
            raise Unjoinable
        return joined


def _line_of(key: Key) -> tuple[object, ...]:
    return key.kind, key.stack[0], key.with_gradients
