"""Filling the tree that takes a command's writes with copies of the folders that it is expected to write in.

The fallback has no mounts, so its command works in this tree, where all that was not copied is a link to the original.
Under namespaces, the tree is the upper layer of overlays, and needs copies only of what an overlay cannot change.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path

#: A data set or a real checkpoint must not make a check slow, so these limit what is copied for one place.
_MOST_ENTRIES = 20_000
_MOST_ENTRIES_IN_SUBFOLDER = 5000
_MOST_BYTES = 128 << 20
_MOST_BYTES_IN_FILE = 32 << 20


def inside(tree: Path, path: Path | str) -> Path:
    """Return where an absolute path lies in a tree that repeats real paths."""
    return tree / Path(path).relative_to("/")


def make_folder(tree: Path, folder: Path) -> None:
    """Repeat a real folder and its parents in the tree, without their contents."""
    for real in (*reversed(folder.parents), folder):
        if not (own := inside(tree, real)).is_dir():
            own.mkdir()
            own.chmod(stat.S_IMODE(real.stat().st_mode) | stat.S_IRWXU)


def copy_place(tree: Path, place: Path, is_wanted: Callable[[Path], bool] = lambda _: True) -> None:
    """Copy a file or a folder, unless it has too many entries. For one that is missing, repeat its nearest parent."""
    folder = next(path for path in (place, *place.parents) if os.path.isdir(path))  # noqa: PTH112 - never raises
    holds_data = os.path.lexists(place) and len(entries_of(folder, _MOST_ENTRIES)) == _MOST_ENTRIES
    if not holds_data and (entries := _below(place, tree, is_wanted, _MOST_ENTRIES)) is not None:
        make_folder(tree, folder)
        _copy(tree, entries, is_wanted)


def copy_working_directory(tree: Path, folder: Path, is_wanted: Callable[[Path], bool] = lambda _: True) -> None:
    """Copy a folder whatever its size. Each subfolder is copied whole or not at all, or a walk would miss a part."""
    make_folder(tree, folder)
    entries: list[Path] = []
    for entry in entries_of(folder, _MOST_ENTRIES):
        room = min(_MOST_ENTRIES_IN_SUBFOLDER, _MOST_ENTRIES - len(entries))
        if entry.name != ".git" and not os.path.exists(entry / "pyvenv.cfg"):  # noqa: PTH110 - never raises
            entries += _below(entry, tree, is_wanted, room) or []
    _copy(tree, entries, is_wanted)


def _copy(tree: Path, entries: list[Path], is_wanted: Callable[[Path], bool]) -> None:
    room = _MOST_BYTES
    for path in sorted(entries, key=lambda entry: len(entry.parts)):
        with contextlib.suppress(OSError):  # what cannot be read here cannot be read by the command either
            found = path.lstat()
            if stat.S_ISDIR(found.st_mode):
                make_folder(tree, path)
            is_small = stat.S_ISREG(found.st_mode) and found.st_size <= min(room, _MOST_BYTES_IN_FILE)
            if is_small and is_wanted(path) and not inside(tree, path).exists():
                shutil.copy2(path, inside(tree, path))
                room -= found.st_size


def link_the_rest(tree: Path) -> None:
    """Give each folder of the tree a link for every real entry that it lacks."""
    for own, _, _ in list(os.walk(tree)):
        for entry in entries_of(Path("/", os.path.relpath(own, tree))):
            with contextlib.suppress(FileExistsError):
                inside(tree, entry).symlink_to(_link_target(tree, entry))


def entries_of(folder: Path, most: int | None = None) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry.path) for entry in itertools.islice(entries, most))
    except OSError:
        return []


def _link_target(tree: Path, entry: Path) -> Path:
    """A real link leads to the copy of its target, where there is one."""
    target = Path(os.path.realpath(entry))
    own = inside(tree, target)
    return own if target != entry and os.path.realpath(own) == str(own) and os.path.exists(own) else entry  # noqa: PTH110


def _below(top: Path, tree: Path, is_wanted: Callable[[Path], bool], most: int) -> list[Path] | None:
    """Return `top` and the wanted entries below it, or None if they are more than `most`."""
    found = [top] if is_wanted(top) else []
    for path in found:
        # The tree lies in samestep's cache, which may lie in a project.
        if os.path.isdir(path) and not path.is_symlink() and path != tree.parents[2]:  # noqa: PTH112
            found += filter(is_wanted, entries_of(path, most + 1))
        if len(found) > most:
            return None
    return found
