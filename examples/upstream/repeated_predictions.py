"""transformers 5.27.1: under tensor parallelism, `compute_metrics` gets each row once per rank. Runs on the CPU.

The Trainer gathers predictions from all ranks, although those that split a model hold the same rows.

    torchrun --nproc-per-node 2 repeated_predictions.py
"""

from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

ParallelismConfig._validate_accelerator = lambda *_: None  # Not needed on GPUs: accelerate refuses a mesh of CPUs.

torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (8, 8))]
with TemporaryDirectory() as folder:
    LlamaForCausalLM(config).save_pretrained(folder)
    dist.init_process_group("gloo")
    model = LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    args = TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", per_device_eval_batch_size=2, save_strategy="no")
    metrics = Trainer(model, args, compute_metrics=lambda output: {"rows": len(output.predictions)}).evaluate(rows)
if dist.get_rank() == 0:
    print(f"predictions: expected {len(rows)}, actual {metrics['eval_rows']}")
dist.destroy_process_group()
