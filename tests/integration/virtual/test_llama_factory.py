"""Unmodified LLaMA-Factory under `accelerate launch`, with the FSDP settings of hiyouga/LlamaFactory#7641."""

import json
import math
import os

import pytest

pytestmark = pytest.mark.long

STACKS = {
    "0.9.2": ["--with", "llamafactory==0.9.2", "--as-of", "2025-04-08"],
    # Its torchvision needs the torch of its own date.
    "0.9.5": ["--with", "llamafactory==0.9.5", "--with", "torch"],
}
FSDP = {
    "compute_environment": "LOCAL_MACHINE",
    "distributed_type": "FSDP",
    "mixed_precision": "bf16",
    "num_processes": 2,
    "main_process_ip": "127.0.0.1",
    "fsdp_config": {
        "fsdp_sharding_strategy": "FULL_SHARD",
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_state_dict_type": "FULL_STATE_DICT",
        "fsdp_cpu_ram_efficient_loading": True,
        "fsdp_sync_module_states": True,
        "fsdp_use_orig_params": True,
    },
}
TRAINING = {
    "model_name_or_path": "model",
    "stage": "dpo",
    "do_train": True,
    "finetuning_type": "full",
    "dataset": "pairs",
    "dataset_dir": "data",
    "template": "default",
    "cutoff_len": 64,
    "output_dir": "trained",
    "per_device_train_batch_size": 2,
    "max_steps": 2,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "bf16": True,
    "report_to": "none",
}
MAKE_MODEL = """\
import tokenizers, transformers
words = ["<unk>", "<s>", "</s>", *(f"w{index}" for index in range(61))]
core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained("model")
sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained("model")
"""
COLUMNS = {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}


@pytest.fixture
def train(run_exec, free_port, tmp_path):
    def run(version, loss):
        pairs = [{"prompt": f"w{n} w1", "chosen": f"w2 w{n}", "rejected": f"w3 w4 w{n}"} for n in range(16)]
        files = {
            "make_model.py": MAKE_MODEL,
            "train.py": "from llamafactory.train.tuner import run_exp\nrun_exp()\n",
            "fsdp.json": json.dumps({**FSDP, "main_process_port": free_port()}),
            "training.yaml": json.dumps({**TRAINING, "pref_loss": loss}),
            "data/pairs.json": json.dumps(pairs),
            "data/dataset_info.json": json.dumps(
                {"pairs": {"file_name": "pairs.json", "ranking": True, "columns": COLUMNS}}
            ),
        }
        script = "python make_model.py && accelerate launch --config_file fsdp.json train.py training.yaml"
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
        return run_exec("sh", "-c", script, files=files, stack=STACKS[version], env=environment)

    return run


def test_0_9_2_leaves_the_reference_model_of_dpo_on_the_cpu(train):
    done = train("0.9.2", "sigmoid")
    assert (done.status, len(done.findings)) == (1, 1), done.err
    assert done.findings[0]["check"] == "placement"
    assert "ref_model.model.embed_tokens.weight is on cpu" in done.findings[0]["message"]


@pytest.mark.parametrize(("version", "loss"), [("0.9.2", "orpo"), ("0.9.5", "sigmoid")])
def test_it_trains(train, version, loss):
    done = train(version, loss)
    assert (done.status, done.findings) == (0, []), done.err
    state = json.loads((done.folder / "trained/trainer_state.json").read_text())
    norms = [entry["grad_norm"] for entry in state["log_history"] if "grad_norm" in entry]
    assert len(norms) == 2 and all(0 < norm < math.inf for norm in norms)
