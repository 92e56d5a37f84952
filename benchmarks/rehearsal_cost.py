"""What `check` costs: `python benchmarks/rehearsal_cost.py [rows|ranks|fit|grpo]`.

Run it on an idle machine, with the default stack built.
"""

import itertools
import json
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

SMALL = "gallery/healthy/ddp_accumulation.py"
SFT = "model texts --output_dir out --per_device_train_batch_size 2 --save_steps 500 --report_to none"


TRL = "trl {} --accelerate_config {} --num_processes {} --model_name_or_path model --output_dir out"
GRPO = "grpo --dataset_name prompts --reward_funcs rewards.nothing --use_vllm --vllm_mode colocate --num_train_epochs 1"
SEVENTY_B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}


def torchrun(gpus: int, script: str, arguments: str = "") -> list[str]:
    return ["torchrun", f"--nproc-per-node={gpus}", str(ROOT / "examples" / script), *arguments.split()]


def measure(folder: str, gpus: int, command: list[str], *options: str) -> str:
    """The sandbox's processes are not reaped by this one, so they are sampled."""
    environment = {**os.environ, **large_model.OFFLINE, "HF_HOME": f"{folder}/hf"}
    words, started = (
        [sys.executable, "-m", "samestep", "check", f"--gpus={gpus}", *options, "--", *command],
        time.monotonic(),
    )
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
    assert check.returncode == 0 or (options and check.returncode == 1), output
    print(output, file=sys.stderr)
    reached = "reached " + ", ".join(re.findall(r"^  (\w[\w ]*?) +yes\b", output, re.MULTILINE))
    return f"{seconds:.0f} s, {busy:.0f} s of CPU time, {peak / 2**30:.1f} GiB; {reached}"


def main(parts: list[str]) -> None:
    for ranks in (2, 8) if "ranks" in parts else ():
        print(f"{ranks} ranks: {measure(str(ROOT / 'examples'), ranks, torchrun(ranks, SMALL))}")
    for rows in (10**6, 10**7) if "rows" in parts else ():
        with tempfile.TemporaryDirectory() as folder:
            large_model.write(Path(folder))
            file = Path(folder, "texts/train.jsonl")
            lines = file.read_text().splitlines(keepends=True)
            with file.open("w") as texts:
                texts.writelines(itertools.islice(itertools.cycle(lines), rows))
            print(f"{rows:,} rows: {measure(folder, 2, torchrun(2, 'scripts/sft.py', SFT))}", flush=True)
    for ranks, sizes in ((2, {}), (8, SEVENTY_B)) if "fit" in parts else ():
        with tempfile.TemporaryDirectory() as folder:
            large_model.write(Path(folder))
            Path(folder, "model/config.json").write_text(json.dumps(large_model.CONFIG | sizes))
            command = TRL.format("sft --dataset_name texts --save_steps 10", "zero3", ranks).split()
            cost = measure(folder, ranks, command, "--checks=fit", "--gpu-memory=80GiB")
            print(f"fit on {ranks} ranks: {cost}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        large_model.write(Path(folder))
        Path(folder, "rewards.py").write_text("def nothing(completions, **_):\n    return [0.0] * len(completions)\n")
        if "grpo" in parts:
            print(f"GRPO: {measure(folder, 2, TRL.format(f'{GRPO} --save_steps 10', 'multi_gpu', 2).split())}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["ranks", "rows", "fit", "grpo"])
