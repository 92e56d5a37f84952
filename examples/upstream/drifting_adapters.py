"""transformers 5.27.1, PEFT 0.22.0: under FSDP2 with tensor parallelism, LoRA's replicas drift apart. Runs on the CPU.

The Trainer averages an adapter's gradients only where they are no DTensors, and the half that tensor parallelism
splits is one. Here that is `lora_B`. `lora_A` is a plain tensor, and stays the same on all ranks.

    torchrun --nproc-per-node 4 drifting_adapters.py
"""

from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

ParallelismConfig._validate_accelerator = lambda *_: None  # Not needed on GPUs: accelerate refuses a mesh of CPUs.

torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (8, 8))]
with TemporaryDirectory() as folder:
    LlamaForCausalLM(config).save_pretrained(folder)
    dist.init_process_group("gloo")
    model = LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2, fsdp_size=2))
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"]))
    args = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=2,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        save_strategy="no",
    )
    Trainer(model, args, train_dataset=rows).train()

for name, parameter in model.named_parameters():
    if parameter.requires_grad:
        own = (parameter.full_tensor() if isinstance(parameter, DTensor) else parameter).detach().contiguous()
        copies = [torch.empty_like(own) for _ in range(4)]
        dist.all_gather(copies, own)
        if dist.get_rank() == 0:
            gap = (torch.stack(copies) - own).abs().max()
            print(f"largest gap between the ranks' {name.split('.')[-3]}: expected 0, actual {gap:.2g}")
dist.destroy_process_group()
