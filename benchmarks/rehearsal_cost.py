"""How the cost of `check` grows with rows and with ranks: `python benchmarks/rehearsal_cost.py [rows|ranks]`.

Run it on an idle machine, with the default stack built.
"""

import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support import large_model  # noqa: E402

SFT = "model texts --output_dir out --per_device_train_batch_size 2 --save_steps 500 --report_to none"


def measure(folder: str, gpus: int, script: str, arguments: str = "") -> str:
    """The sandbox's processes are not reaped by this one, so they are sampled."""
    command = ["torchrun", f"--nproc-per-node={gpus}", str(ROOT / "examples" / script), *arguments.split()]
    environment = {**os.environ, **large_model.OFFLINE, "HF_HOME": f"{folder}/hf"}
    words, started = [sys.executable, "-m", "samestep", "check", f"--gpus={gpus}", "--", *command], time.monotonic()
    check = psutil.Popen(words, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
    peak, busy = 0, -sum(psutil.cpu_times()[:3])
    for tick in itertools.takewhile(lambda _: check.poll() is None, itertools.count()):
        time.sleep(0.25)
        try:
            processes = [check, *check.children(recursive=True)] if tick % 4 == 0 else []
            peak = max(peak, sum(process.memory_full_info().pss for process in processes))
        except psutil.Error:
            continue
    seconds, busy, output = time.monotonic() - started, busy + sum(psutil.cpu_times()[:3]), check.stdout.read()
    assert check.returncode == 0, output
    reached = "reached " + ", ".join(re.findall(r"^  (\w[\w ]*?) +yes\b", output, re.MULTILINE))
    return f"{seconds:.0f} s, {busy:.0f} s of CPU time, {peak / 2**30:.1f} GiB; {reached}"


def main(parts: list[str]) -> None:
    for ranks in (2, 8) if "ranks" in parts else ():
        print(f"{ranks} ranks: {measure(str(ROOT / 'examples'), ranks, 'gallery/healthy/ddp_accumulation.py')}")
    for rows in (10**6, 10**7) if "rows" in parts else ():
        with tempfile.TemporaryDirectory() as folder:
            large_model.write(Path(folder))
            file = Path(folder, "texts/train.jsonl")
            lines = file.read_text().splitlines(keepends=True)
            with file.open("w") as texts:
                texts.writelines(itertools.islice(itertools.cycle(lines), rows))
            print(f"{rows:,} rows: {measure(folder, 2, 'scripts/sft.py', SFT)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["ranks", "rows"])
