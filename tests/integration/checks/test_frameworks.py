"""`samestep check` on other projects' own commands, unedited, with the config of an 8B model."""

import json
import subprocess
from pathlib import Path

import pytest

from support import large_model

pytestmark = pytest.mark.long

SCRIPTS = Path(__file__).parents[3] / "examples" / "scripts"
TRL = "--model_name_or_path model --output_dir out --per_device_train_batch_size 2 --gradient_accumulation_steps 2"
QLORA = "--use_peft --load_in_4bit --dtype bfloat16 --bnb_4bit_quant_storage bfloat16"
#: The last epoch is not the best, and there are so few steps that a slow machine gets to their end too.
OVERFITTING = "--seed 0 --learning_rate 1e-2 --lr_scheduler_type constant --per_device_train_batch_size 32"
MODES = {
    "ddp": "--accelerate_config multi_gpu",
    "fsdp2-qlora": f"--accelerate_config fsdp2 {QLORA}",
    "zero3": "--accelerate_config zero3",
}


class LostGroup(Exception):
    """A scheduler has more parameter groups than its optimizer."""


class Crashed(Exception):
    """A model was not taken out of its wrapper."""


class NotTheBest(Exception):
    """A script takes its last model for its best one."""


KNOWN_CRASHES = {
    "zip() argument 2 is longer": LostGroup,
    "'DistributedDataParallel' object has no": Crashed,
    "of the loaded best model": NotTheBest,
}
DROPS_EMPTY_GROUP = pytest.mark.xfail(raises=LostGroup, reason="DeepSpeed drops an empty group behind the scheduler")
ASSUMES_THE_BEST = pytest.mark.xfail(raises=NotTheBest, reason="the example tests a best model that it did not load")


@pytest.fixture
def check(cli, tmp_path):
    large_model.write(tmp_path)

    def run(command, *options, gpus=2, status="passed"):
        environment = {**large_model.OFFLINE, "HF_HOME": str(tmp_path / "hf")}
        done = cli("check", "--gpus", gpus, *options, "--", *command.split(), env=environment)
        (case,) = done.report["cases"]
        print(done.out)
        for words, crash in KNOWN_CRASHES.items():
            if any(words in finding["message"] for finding in case["findings"]):
                raise crash(done.out)
        assert (done.status, case["status"]) == (int(status == "failed"), status)
        assert not (tmp_path / "out").exists()
        return case

    return run


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("trainer", "rows"), [("sft", "texts"), ("dpo", "pairs")])
def test_trl(check, trainer, rows, mode):
    case = check(f"trl {trainer} {MODES[mode]} --num_processes {{gpus}} {TRL} --dataset_name {rows} --save_steps 20")
    assert (case["not_checked"], case["notes"]) == ({}, [])
    assert case["reached"] == ["step", "epoch_end", "save", "resume", "exit"]
    assert case["curves"]["loss"] == pytest.approx(case["reference_curves"]["loss"], rel=1e-4)
    assert any("fp32" in sentence for sentence in case["changed"])


def test_trl_on_eight_ranks(check):
    assert "parity" in check(f"trl sft {MODES['zero3']} {TRL} --dataset_name texts", gpus=8)["checked"]


@pytest.mark.parametrize("trainer", ["grpo", "rloo"])
def test_a_trainer_that_samples(check, trainer):
    options = "--dataset_name prompts --reward_model_name_or_path model --max_completion_length 8 --num_generations 4"
    assert "parity" in check(f"trl {trainer} {MODES['ddp']} --num_processes {{gpus}} {TRL} {options}")["checked"]


@pytest.mark.parametrize(
    ("mode", "more"),
    [
        ("--multi_gpu", "--load_best_model"),
        pytest.param("--multi_gpu", OVERFITTING, marks=ASSUMES_THE_BEST),
        pytest.param("--use_deepspeed --zero_stage 2", "--load_best_model", marks=DROPS_EMPTY_GROUP),
    ],
)
def test_an_example_of_accelerate(check, tmp_path, mode, more):
    source = "https://github.com/huggingface/accelerate"
    subprocess.run(["git", "clone", "--quiet", "--depth=1", "--branch=v1.9.0", source], cwd=tmp_path, check=True)
    launch = f"accelerate launch {mode} --gradient_accumulation_steps 2 --num_processes {{gpus}}"
    script = "accelerate/examples/by_feature/deepspeed_with_config_support.py"
    options = "--model_name_or_path model --dataset_name texts --block_size 16 --gradient_accumulation_steps 2"
    case = check(f"{launch} {script} {options} --per_device_train_batch_size 2 --output_dir out {more}")
    assert "parity" in case["checked"]


def test_llama_factory(check, tmp_path):
    columns = {"prompt": "prompt", "response": "chosen"}
    (tmp_path / "pairs/dataset_info.json").write_text(
        json.dumps({"own": {"file_name": "train.jsonl", "columns": columns}})
    )
    settings = {
        "model_name_or_path": "model",
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "bf16": True,
        "dataset": "own",
        "dataset_dir": "pairs",
        "template": "default",
        "output_dir": "out",
        "report_to": "none",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "warmup_ratio": 0.1,
    }
    (tmp_path / "sft.yaml").write_text(json.dumps(settings))
    # Its torchvision needs the torch of its own date.
    assert (
        "parity"
        in check("llamafactory-cli train sft.yaml", "--with", "llamafactory==0.9.5", "--with", "torch")["checked"]
    )


TORCHRUN = "torchrun --nproc-per-node 2"
#: It stands for a loss that is divided by the world size although the ranks' gradients are averaged.
HALVING = """
import os, accelerate
backward = accelerate.Accelerator.backward
accelerate.Accelerator.backward = lambda self, loss, **kw: backward(self, loss / self.num_processes, **kw)
import sys
"""
PPO = "--output_dir out --per_device_train_batch_size 2 --response_length 6 --total_episodes 4000 --report_to none"
#: The command around a script, its stack, and the fault that is planted in a copy.
OWN_SCRIPTS = {
    "ppo": (f"{TORCHRUN} own.py model prompts {PPO}", ["trl==1.12.0"], ("import sys\n", HALVING)),
    "embeddings": (f"{TORCHRUN} own.py model pairs", ["sentence-transformers"], ("import sys\n", HALVING)),
    "regression": (
        "python own.py",
        ["lightning"],
        (
            "return F.mse_loss(self.network(batch[0]), batch[1])",
            "return F.mse_loss(self.network(batch[0]), batch[1]) / self.trainer.world_size",
        ),
    ),
}


@pytest.mark.parametrize("is_faulty", [False, True], ids=["healthy", "faulty"])
@pytest.mark.parametrize("name", OWN_SCRIPTS)
def test_a_script_for_another_trainer(check, tmp_path, name, is_faulty):
    command, stack, fault = OWN_SCRIPTS[name]
    script = (SCRIPTS / f"{name}.py").read_text()
    (tmp_path / "own.py").write_text(script.replace(*fault) if is_faulty else script)
    options = [*(f"--with={each}" for each in stack), *(["--checks=parity"] if is_faulty or name == "ppo" else [])]
    case = check(command, *options, status="failed" if is_faulty else "passed")
    assert "parity" in case["checked"]
    if is_faulty:
        assert "factor of 2" in case["findings"][0]["message"]
    elif name != "ppo":
        assert {"save", "resume", "exit"} <= {*case["reached"]}


@pytest.mark.xfail(
    raises=Crashed, strict=True, reason="PPO does not find its policy inside DDP's wrapper when it saves"
)
def test_ppo_saves_its_model(check):
    check(f"{TORCHRUN} {SCRIPTS / 'ppo.py'} model prompts {PPO}", "--with=trl==1.12.0")


@pytest.mark.parametrize("trainer", ["grpo", "rloo"])
def test_a_fault_in_a_trainer_that_samples(check, tmp_path, trainer):
    rewards = "lambda completions, **_: [len(text) % 7 for text in completions]"
    (tmp_path / "own.py").write_text(
        f"{HALVING}import datasets, trl\n"
        "options = dict(per_device_train_batch_size=2, num_generations=4, max_completion_length=8)\n"
        f"config = trl.{trainer.upper()}Config('out', **options)\n"
        "prompts = datasets.load_dataset('prompts', split='train')\n"
        f"trl.{trainer.upper()}Trainer('model', {rewards}, config, prompts).train()\n"
    )
    (finding,) = check(f"{TORCHRUN} own.py", "--checks=parity", status="failed")["findings"]
    assert "factor of 2" in finding["message"]
