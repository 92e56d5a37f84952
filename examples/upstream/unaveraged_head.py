"""TRL 1.20.0, accelerate 1.16.0: under FSDP2, an untied head's gradient is never averaged. Runs on the CPU.

accelerate shards the head alone if the final norm is no direct child of the base model, as in OPT and Qwen2.5-VL.
SFT's fused head never calls that module. It gathers the weight with `full_tensor`, whose backward pass only takes a
slice. Llama, whose norm accelerate finds, is the control.

    torchrun --nproc-per-node 2 unaveraged_head.py
"""

import copy
from types import SimpleNamespace

import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils.fsdp_utils import fsdp2_prepare_model
from transformers import AutoModelForCausalLM, LlamaConfig, OPTConfig
from trl.trainer.utils import add_fused_lm_head

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
ids = torch.randint(3, 64, (2, 8))
sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}

for config in (
    LlamaConfig(**sizes, intermediate_size=32),
    OPTConfig(**sizes, ffn_dim=32, dropout=0.0, tie_word_embeddings=False),
):
    whole = AutoModelForCausalLM.from_config(config)
    sharded = copy.deepcopy(whole)
    add_fused_lm_head(sharded)  # as SFTTrainer does

    # `Accelerator` turns FSDP on only for GPUs, so call the function that its `prepare` calls.
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator = SimpleNamespace(
        state=SimpleNamespace(fsdp_plugin=plugin),
        mixed_precision="no",
        device=torch.device("cpu"),
        is_main_process=rank == 0,
    )
    sharded = fsdp2_prepare_model(accelerator, sharded)

    whole(input_ids=ids, labels=ids).loss.backward()
    sharded(input_ids=ids[[rank]], labels=ids[[rank]], fused_lm_head=True).loss.backward()
    expected, actual = whole.lm_head.weight.grad, sharded.lm_head.weight.grad.full_tensor()
    if rank == 0:
        error = (actual - expected).norm() / expected.norm()
        print(f"relative error of the head's gradient in {config.model_type}: expected 0.000, actual {error:.3f}")
dist.destroy_process_group()
