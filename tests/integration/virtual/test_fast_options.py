"""A fine-tuning script with the options that only a GPU has, unedited under `samestep check`."""

import json

import pytest

from support import large_model

pytestmark = pytest.mark.long

SCRIPT = """\
import sys
import datasets, torch, transformers, trl

for_gpus = dict(bf16=True, tf32=True, use_liger_kernel=True, optim=sys.argv[1], packing=True, max_length=64)
batches = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, dataloader_num_workers=1)
schedule = dict(max_steps=4, warmup_steps=1, eval_strategy="steps", eval_steps=2, save_steps=2)
arguments = trl.SFTConfig("out", report_to="none", **for_gpus, **batches, **schedule)
loading = dict(dtype=torch.bfloat16, attn_implementation="flash_attention_2")
rows = datasets.load_dataset("texts", split="train")
trl.SFTTrainer(
    transformers.AutoModelForCausalLM.from_pretrained("model", **loading),
    arguments,
    train_dataset=rows.skip(8),
    eval_dataset=rows.take(8),
).train()
"""
AUTO = ("gradient_accumulation_steps", "gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu")
ZERO3 = {
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "zero_optimization": {"stage": 3},
    **dict.fromkeys(AUTO, "auto"),
}
LAUNCHES = {
    "zero3": "--use_deepspeed --deepspeed_config_file zero3.json --zero3_init_flag true",
    "fsdp2": (
        "--use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP --mixed_precision bf16 "
        "--fsdp_state_dict_type SHARDED_STATE_DICT --fsdp_cpu_ram_efficient_loading true"
    ),
}


class MixedTensors(Exception):
    """DTensor refused an operator that was also given a plain tensor."""


NO_DTENSORS = pytest.mark.xfail(raises=MixedTensors, reason="bitsandbytes keeps a DTensor's state in plain tensors")


@pytest.mark.parametrize(
    ("mode", "optimizer", "stand_ins"),
    [
        ("zero3", "paged_adamw_8bit", ["Flash attention", "Liger", "fused_adam"]),
        ("fsdp2", "adamw_torch_fused", ["Flash attention", "Liger"]),
        pytest.param("fsdp2", "paged_adamw_8bit", ["paged optimizer"], marks=NO_DTENSORS),
    ],
)
def test_it_passes_check(cli, free_port, tmp_path, mode, optimizer, stand_ins):
    large_model.write(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "zero3.json").write_text(json.dumps(ZERO3))
    launch = f"accelerate launch --num_processes 2 --main_process_port {free_port()} {LAUNCHES[mode]}"
    environment = {**large_model.OFFLINE, "HF_HOME": str(tmp_path / "hf")}
    done = cli("check", "--gpus", 2, "--", *launch.split(), "train.py", optimizer, env=environment)
    (case,) = done.report["cases"]
    print(done.out)
    for finding in case["findings"]:
        if "got mixed torch.Tensor and DTensor" in finding["message"] and "bitsandbytes/" in finding["location"]:
            raise MixedTensors(finding["message"])
    assert (done.status, {"placement", "parity", "collectives", "data"} - set(case["checked"])) == (0, set())
    assert all(name in " ".join(case["changed"]) for name in stand_ins)
