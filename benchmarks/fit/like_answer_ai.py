"""LoRA or QLoRA in bf16 under FSDP1, with the settings of Answer.AI's benchmarks of March 2024."""

import os
from functools import partial

import bitsandbytes
import peft
import torch
import transformers
from sizes import MODELS, STEPS, make_parser
from torch import Tensor, distributed, nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as checkpointing
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

TARGETS = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"]


def keep_input(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """Hold a quantized layer's input for as long as its graph lives, as bitsandbytes 0.43.0 did."""
    if output.grad_fn is not None:
        output.grad_fn.metadata["input"] = inputs[0]


def quantize(linear: nn.Linear) -> nn.Module:
    """Quantize on the GPU. The packed weight returns to the CPU, and its scales stay behind, unsharded."""
    settings = {"compute_dtype": torch.bfloat16, "quant_type": "nf4", "quant_storage": torch.bfloat16}
    layer = bitsandbytes.nn.Linear4bit(linear.in_features, linear.out_features, bias=False, device="meta", **settings)
    layer.weight = bitsandbytes.nn.Params4bit(linear.weight.data, False, **vars(layer.weight)).cuda()
    layer.weight.data = layer.weight.data.cpu()
    layer.register_forward_hook(keep_input)
    return layer


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, LlamaDecoderLayer)


def is_unit(module: nn.Module) -> bool:
    """Each decoder layer is sharded by itself, and so is each of LoRA's matrices."""
    return is_layer(module) or (isinstance(module, nn.Linear) and module.weight.requires_grad)


def train_on(model: nn.Module, ids: Tensor) -> None:
    """As in transformers 4.39, the logits are cast to fp32, copied by the shift, and alive during backward."""
    logits = model(ids).logits.float()
    functional.cross_entropy(logits[:, :-1].contiguous().flatten(0, 1), ids[:, 1:].flatten()).backward()


parser = make_parser(__doc__)
parser.add_argument("--quantize", action="store_true")
parser.add_argument("--offload", action="store_true", help="keep parameters on the CPU")
parser.add_argument("--replicate", action="store_true", help="do not shard")
options = parser.parse_args()
sizes = MODELS[options.model]
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
distributed.init_process_group("nccl")

config = transformers.LlamaConfig(
    vocab_size=sizes.vocabulary,
    hidden_size=sizes.width,
    intermediate_size=sizes.inner,
    num_hidden_layers=sizes.layers,
    num_attention_heads=sizes.heads,
    num_key_value_heads=sizes.key_heads,
    use_cache=False,
)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
if options.quantize:
    for name in [name for name, module in model.model.named_modules() if isinstance(module, nn.Linear)]:
        model.model.set_submodule(name, quantize(model.model.get_submodule(name)))
    model.is_loaded_in_4bit = True
    torch.cuda.empty_cache()
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=64, lora_alpha=16, lora_dropout=0.1, target_modules=TARGETS)
# PEFT did not yet keep adapters in fp32.
model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
model.enable_input_require_grads()
model = FullyShardedDataParallel(
    model,
    sharding_strategy=ShardingStrategy.NO_SHARD if options.replicate else ShardingStrategy.FULL_SHARD,
    auto_wrap_policy=partial(lambda_auto_wrap_policy, lambda_fn=is_unit),
    cpu_offload=CPUOffload(offload_params=options.offload),
    device_id=torch.cuda.current_device(),
    sync_module_states=True,
)
reentrant = partial(checkpointing.checkpoint_wrapper, checkpoint_impl=checkpointing.CheckpointImpl.REENTRANT)
checkpointing.apply_activation_checkpointing(model, reentrant, is_layer)

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
model.train()
for _ in range(STEPS):
    train_on(model, torch.randint(sizes.vocabulary, (options.batch, options.tokens)).cuda())
    optimizer.step()
    optimizer.zero_grad()
distributed.destroy_process_group()
