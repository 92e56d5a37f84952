"""PEFT 0.22.0: resuming LoRA under FSDP1 loads no adapter weight. Runs on the CPU.

When the Trainer resumes, accelerate's `load_fsdp_model` hands the wrapped model to `set_peft_model_state_dict`. That
looks for the prefix "base_model.model." in parameter names that FSDP1 has changed, strips it from every key, and loads
without `strict`. The model without FSDP is the control.

    torchrun --nproc-per-node 2 lost_adapter.py
"""

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from transformers import LlamaConfig, LlamaForCausalLM

dist.init_process_group("gloo")
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)

for is_sharded in (False, True):
    torch.manual_seed(0)
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=4, target_modules=["q_proj"]))
    checkpoint = {key: torch.ones_like(value) for key, value in get_peft_model_state_dict(model).items()}
    if is_sharded:
        model = FSDP(model, device_id=torch.device("cpu"), use_orig_params=True)
    set_peft_model_state_dict(model, checkpoint)

    (weight,) = (value for key, value in model.state_dict().items() if "lora_B" in key)
    if dist.get_rank() == 0:
        print(f"mean of lora_B after loading into {type(model).__name__}: expected 1.0, actual {weight.mean().item()}")
dist.destroy_process_group()
