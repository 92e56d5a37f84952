"""Keeping the files of a run as they were at a checkpoint, since later steps replace and remove them."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from samestep.records.source import outside_copies
from samestep.records.timeline import TIMELINE_SUFFIX
from samestep.worker.rehearsal.board import Board

_MOST_BYTES = 2 << 30


def take(board: Board, step: int, world_size: int) -> bool:
    """Call on every rank. The first copies the files while the others wait, so that none begins the next checkpoint."""
    board.propose(f"arrived-{step}-{board.rank()}", True)
    if board.rank():
        return board.wait_for(f"copied-{step}")
    if have_arrived := board.wait_for(*(f"arrived-{step}-{rank}" for rank in range(world_size))):
        files, folder = set(_written(board)), board.folder / f"snapshot-{step}"
        if sum(file.lstat().st_size for file in files) < _MOST_BYTES:
            for file in files:
                (copy := folder / outside_copies(str(file))[1:]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy, follow_symlinks=False)
            board.write("snapshot", step=step, text=str(folder))
    board.propose(f"copied-{step}", True)
    return have_arrived


def as_seen_here(path: str) -> Path:
    """Without namespaces, a real path lies in the same tree of copies as the working directory."""
    return Path(str(Path.cwd()).removesuffix(outside_copies(str(Path.cwd()))) + path)


def _written(board: Board) -> Iterator[Path]:
    """All that is new beside and below the paths that any rank wrote, since compiled code writes unseen."""
    texts = (file.read_text() for file in board.folder.glob(f"*{TIMELINE_SUFFIX}"))
    accesses = (json.loads(line)["access"] for text in texts for line in text.split("\n")[:-1] if '"access": {' in line)
    paths = {as_seen_here(each["target"] or each["path"]) for each in accesses if each["action"] != "reads"}
    folders = {path.parent for path in paths if path.parent.is_dir()}
    folders |= {Path(parent) for path in paths if not path.is_symlink() for parent, _, _ in os.walk(path)}
    for file in (file for folder in folders for file in folder.iterdir()):
        if (file.is_symlink() and file in paths) or (file.is_file() and not board.is_from_before(file)):
            yield file
