"""The time and disk that a further stack costs once uv has its downloads: `python benchmarks/probe_cost.py`."""

import os
import tempfile
import time
from pathlib import Path

from samestep.engine.options import Options
from samestep.engine.session import Session
from samestep.host.cache import cache_root
from samestep.scenario.load import make_case
from samestep.stacks.provider import StackChoice

RELEASES = ("4.46.1", "4.49.0", "4.53.0", "4.57.6")


def unshared_bytes(folder: Path, seen: set[int]) -> int:
    """Of the files that no earlier stack links to. uv's cache holds the same copy, and is counted with them."""
    files = {status.st_ino: status for status in (path.lstat() for path in folder.rglob("*"))}
    size = sum(status.st_blocks * 512 for inode, status in files.items() if inode not in seen)
    seen.update(files)
    return size


def probe(release: str) -> tuple[float, Path]:
    started = time.monotonic()
    case = make_case({"trainer": "causal_lm", "parallelism": "ddp"}, Path.cwd())
    with Session(Options(StackChoice((f"transformers=={release}",)), use_stored=False)) as session:
        result = session.run_case(case)
        assert result.status in ("passed", "failed"), result.reason
        return time.monotonic() - started, session.target(case, session.options.stack).stack.bin.parent


def main() -> None:
    for release in RELEASES:
        with Session(Options()) as session:
            session.stacks.get(StackChoice((f"transformers=={release}",)))  # fills uv's download cache
    with tempfile.TemporaryDirectory(dir=cache_root()) as empty:  # on the same disk, for hard links
        os.environ["SAMESTEP_CACHE"] = empty
        seen: set[int] = set()
        for index, release in enumerate(RELEASES):
            seconds, folder = probe(release)
            kind = "further" if index else "first"
            print(f"transformers {release:7} {kind:7} {seconds:5.1f} s  {unshared_bytes(folder, seen) / 1e6:6.0f} MB")


if __name__ == "__main__":
    main()
