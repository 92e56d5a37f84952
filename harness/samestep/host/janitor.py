"""Removing a command's temporary files however the controller ends, since they may hold its secrets.

As a program, this reads a folder to remove from each line that starts with `+`, and forgets it again on a `-`. It acts
when its input closes, which the controller and every keeper hold open until they have ended.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

#: The descriptors that a keeper inherits, so that nothing is removed while its processes still write.
held_open: list[int] = []


def watch(folder: Path) -> None:
    _tell("+", folder)


def remove(folder: Path) -> None:
    _remove_tree(folder)
    _tell("-", folder)


@contextlib.contextmanager
def temporary_folder(folder: Path) -> Iterator[Path]:
    watch(folder)
    folder.mkdir(mode=0o700)
    try:
        yield folder
    finally:
        remove(folder)


def _tell(sign: str, folder: Path) -> None:
    with contextlib.suppress(BrokenPipeError):  # someone has ended it, and the controller still cleans up by itself
        os.write(_janitor(), f"{sign}{json.dumps(str(folder))}\n".encode())


@functools.cache
def _janitor() -> int:
    reading, writing = os.pipe()
    quiet = subprocess.DEVNULL
    program = [sys.executable, "-I", "-S", __file__]
    janitor = subprocess.Popen(program, stdin=reading, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True)
    os.close(reading)
    held_open.append(writing)
    atexit.register(_dismiss, janitor, writing)
    return writing


def _dismiss(janitor: subprocess.Popen[bytes], pipe: int) -> None:
    os.close(pipe)
    with contextlib.suppress(subprocess.TimeoutExpired):
        janitor.wait(1)


def _remove_tree(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    # Overlays leave folders that not even their owner may enter, and so may a command.
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            with contextlib.suppress(OSError):
                if not child.is_symlink():
                    child.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def _main() -> None:
    due: set[str] = set()
    for line in sys.stdin:
        (due.add if line[0] == "+" else due.discard)(json.loads(line[1:]))
    for folder in due:
        _remove_tree(Path(folder))


if __name__ == "__main__":
    _main()
