"""axolotl's own command, unedited, with the options that its examples for SFT use."""

import json
import math

import pytest

from support import large_model

pytestmark = pytest.mark.long

STACK = ["--with", "axolotl==0.19.0"]
SFT = {
    "base_model": "model",
    "datasets": [{"path": "texts/train.jsonl", "ds_type": "json", "type": "completion"}],
    "dataset_num_proc": 1,
    "output_dir": "out",
    "adapter": "lora",
    "lora_r": 8,
    "lora_alpha": 16,
    "lora_dropout": 0.05,
    "lora_target_linear": True,
    "sequence_len": 64,
    "sample_packing": True,
    "attn_implementation": "flash_attention_2",
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
    "optimizer": "adamw_8bit",
    "learning_rate": 0.01,
    "lr_scheduler": "cosine",
    "bf16": "auto",
    "gradient_checkpointing": True,
    "logging_steps": 1,
}
MAKE_WEIGHTS = """\
import transformers
sizes = dict(vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained("model")
"""


@pytest.fixture
def offline(tmp_path):
    large_model.write(tmp_path)
    (tmp_path / "sft.yaml").write_text(json.dumps(SFT))
    return {**large_model.OFFLINE, "AXOLOTL_DO_NOT_TRACK": "1", "HF_HOME": str(tmp_path / "hf"), "OMP_NUM_THREADS": "1"}


@pytest.fixture
def command(free_port):
    return f"axolotl train sft.yaml -- --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {free_port()}"


def test_sft_trains(cli, offline, command, tmp_path):
    (tmp_path / "make_weights.py").write_text(MAKE_WEIGHTS)
    done = cli("exec", "--gpus", 2, *STACK, "--", "sh", "-c", f"python make_weights.py && {command}", env=offline)
    assert (done.status, done.report.get("findings")) == (0, []), done.out + done.err
    state = json.loads((tmp_path / "out/checkpoint-3/trainer_state.json").read_text())
    norms = [entry["grad_norm"] for entry in state["log_history"] if "grad_norm" in entry]
    assert len(norms) == 3 and all(0 < norm < math.inf for norm in norms)
    assert (tmp_path / "out/adapter_model.safetensors").is_file()


def test_sft_passes_check(cli, offline, command):
    done = cli("check", "--gpus", 2, *STACK, "--", *command.split(), env=offline)
    (case,) = done.report["cases"]
    print(done.out)
    assert (done.status, {"placement", "parity", "collectives"} - set(case["checked"])) == (0, set())
