"""Ratios of speed, each timed side by side, and how cost grows: `python benchmarks/speed.py [PART...]`.

The parts are launchers, check, growth and listing. Run it on an idle machine, with the default stack built.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support import large_model  # noqa: E402

#: A run so short that `check` has nothing to shrink, with a model that `exec` can load.
SFT = "tiny texts --output_dir out --per_device_train_batch_size 2 --max_steps 12 --save_steps 4 --report_to none"
MAKE_TINY = """
import transformers
sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
config = transformers.LlamaConfig(vocab_size=504, pad_token_id=0, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained("tiny")
transformers.AutoTokenizer.from_pretrained("model").save_pretrained("tiny")
"""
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


def check() -> None:
    with tempfile.TemporaryDirectory() as folder:
        large_model.write(Path(folder))

        def seconds(subcommand: str, *command: str) -> float:
            words, started = (
                [sys.executable, "-m", "samestep", subcommand, "--gpus=2", "--", *command],
                time.monotonic(),
            )
            environment = {**os.environ, **large_model.OFFLINE, "HF_HOME": f"{folder}/hf"}
            subprocess.run(words, cwd=folder, env=environment, check=True, capture_output=True)
            return time.monotonic() - started

        seconds("exec", "python", "-c", MAKE_TINY)
        for name, is_bf16 in (("fp32", False), ("bf16", True)):
            command = ["torchrun", "--nproc-per-node=2", str(ROOT / "examples/scripts/sft.py"), *SFT.split()]
            checked, plain = (seconds(each, *command, f"--bf16={is_bf16}") for each in ("check", "exec"))
            print(f"{name}: check {checked:.0f} s, exec {plain:.0f} s, {checked / plain:.1f} times as long", flush=True)


def growth() -> None:
    for seeds in (1, 10):
        seconds, controller, server = run(with_seeds(seeds))
        print(f"{24 * seeds} cases: {seconds:.0f} s, controller {controller >> 20} MiB, fork server {server >> 20} MiB")


def listing() -> None:
    for command in (["samestep", "list", "matrix.yaml"], ["pytest", "--collect-only", "-q", "matrix.yaml"]):
        seconds = min(measure(with_seeds(417), *command)[0] for _ in range(3))
        print(f"{24 * 417} cases: {' '.join(command[:2])} {seconds:.2f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (listing, launchers, check, growth)}
    for name in sys.argv[1:] or parts:
        parts[name]()
