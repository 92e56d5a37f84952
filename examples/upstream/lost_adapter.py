"""PEFT 0.22.0: resuming LoRA under FSDP1 loads no adapter weight. Runs on the CPU.

`set_peft_model_state_dict` looks for the prefix "base_model.model." in parameter names that FSDP1 has changed, strips
it from every key, and loads without `strict`. This script loads with the call that the Trainer makes.

    torchrun --nproc-per-node 2 lost_adapter.py
"""

from tempfile import TemporaryDirectory

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import load_fsdp_model
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from transformers import LlamaConfig, LlamaForCausalLM

accelerator = Accelerator(cpu=True)
plugin = FullyShardedDataParallelPlugin(fsdp_version=1, state_dict_type="FULL_STATE_DICT")
torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)


def adapted(value):
    """Build a model whose adapter weights all equal `value`."""
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=4, target_modules=["q_proj"]))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.constant_(parameter, value)
    return model


with TemporaryDirectory() as folder:
    torch.save(get_peft_model_state_dict(adapted(1.0)), f"{folder}/pytorch_model_fsdp.bin")  # as in a checkpoint
    resumed = FSDP(adapted(0.0), device_id=torch.device("cpu"), use_orig_params=True)
    load_fsdp_model(plugin, accelerator, resumed, folder, adapter_only=True)

with FSDP.summon_full_params(resumed):
    weights = torch.cat([parameter.flatten() for name, parameter in resumed.named_parameters() if "lora_" in name])
    accelerator.print(f"mean adapter weight after loading: expected 1.0, actual {weights.mean().item()}")
accelerator.end_training()
