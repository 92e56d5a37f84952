"""A whole `check` of a TRL script against one `exec` of the same steps: `python benchmarks/check_cost.py [ROUNDS]`.

`check` gets the config of an 8B model, and shrinks it. `exec` gets a model that is already tiny, with the same
vocabulary. Run it on an idle machine, with the default stack built.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support import large_model  # noqa: E402

TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SAVE_TINY_MODEL = f"""
import transformers
config = transformers.AutoConfig.from_pretrained("model", head_dim=16, **{TINY!r})
transformers.AutoModelForCausalLM.from_config(config).save_pretrained("tiny")
transformers.AutoTokenizer.from_pretrained("model").save_pretrained("tiny")
"""
#: In 16 bits, which are TRL's default, `check` runs the command once more in fp32.
PRECISIONS = {"bf16": "--bf16 true", "fp32": "--bf16 false"}


def training(model: str, precision: str) -> list[str]:
    options = f"--output_dir out --max_steps 3 --per_device_train_batch_size 2 {PRECISIONS[precision]}"
    return [
        "torchrun",
        "--nproc-per-node",
        "2",
        str(ROOT / "examples/scripts/sft.py"),
        model,
        "texts",
        *options.split(),
    ]


def seconds(folder: str, subcommand: str, words: list[str]) -> float:
    environment = {**os.environ, **large_model.OFFLINE, "HF_HOME": f"{folder}/hf"}
    command = [sys.executable, "-m", "samestep", subcommand, "--gpus", "2", "--", *words]
    started = time.monotonic()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return time.monotonic() - started


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        large_model.write(Path(folder))
        seconds(folder, "exec", ["python", "-c", SAVE_TINY_MODEL])
        seconds(folder, "exec", training("tiny", "fp32"))  # fills the cache of the dataset, for both sides
        for precision in PRECISIONS:
            sides = (("check", training("model", precision)), ("exec", training("tiny", precision)))
            times = [[seconds(folder, *side) for side in sides] for _ in range(rounds)]
            check, alone = map(statistics.median, zip(*times, strict=True))
            print(f"{precision}: check {check:.1f} s, exec {alone:.1f} s, {check / alone:.2f} times as long")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
