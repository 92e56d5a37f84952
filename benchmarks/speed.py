"""The warm launcher against `accelerate launch`, and how cost grows: `python benchmarks/speed.py [PART...]`.

The parts are launchers, growth and listing. Run it on an idle machine, with the default stack built.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MATRIX = """
matrix:
  trainer: [sft, dpo]
  parallelism: [ddp, fsdp2, zero2]
  adapter: [none, lora]
  grad_accum: [1, 2]
"""
_SAMPLE_SECONDS = 1.0


def with_seeds(count: int) -> str:
    return f"{MATRIX}  seed: {list(range(count))}\n"


def measure(scenario: str, *arguments: str) -> tuple[float, int, int]:
    """Seconds, and the peak resident bytes of the controller and of its fork server."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "matrix.yaml").write_text(scenario)
        started, controller, server = time.monotonic(), 0, 0
        process = psutil.Popen([sys.executable, "-m", *arguments], cwd=folder, stdout=subprocess.DEVNULL)
        while True:
            try:
                status = process.wait(_SAMPLE_SECONDS)
                break
            except psutil.TimeoutExpired:
                controller, server = max(controller, process.memory_info().rss), max(server, _server_bytes(process))
        assert status == 0, f"{' '.join(arguments)} ended with status {status}"
        return time.monotonic() - started, controller, server


def _server_bytes(controller: psutil.Process) -> int:
    try:
        return sum(server.memory_info().rss for keeper in controller.children() for server in keeper.children())
    except psutil.NoSuchProcess:
        return 0


def run(scenario: str, *options: str) -> tuple[float, int, int]:
    return measure(scenario, "samestep", "run", "matrix.yaml", "--no-cache", *options)


def launchers() -> None:
    warm, cold = (run(MATRIX, "-j2", "--launcher", name)[0] for name in ("warm", "accelerate"))
    print(f"24 cases: warm {warm:.0f} s, accelerate {cold:.0f} s, {cold / warm:.1f} times faster")


def growth() -> None:
    for seeds in (1, 10):
        seconds, controller, server = run(with_seeds(seeds))
        print(f"{24 * seeds} cases: {seconds:.0f} s, controller {controller >> 20} MiB, fork server {server >> 20} MiB")


def listing() -> None:
    for command in (["samestep", "list", "matrix.yaml"], ["pytest", "--collect-only", "-q", "matrix.yaml"]):
        seconds = min(measure(with_seeds(417), *command)[0] for _ in range(3))
        print(f"{24 * 417} cases: {' '.join(command[:2])} {seconds:.2f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (listing, launchers, growth)}
    for name in sys.argv[1:] or parts:
        parts[name]()
