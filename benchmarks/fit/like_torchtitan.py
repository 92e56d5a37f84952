"""Pretraining under FSDP2 with selective checkpointing, with the settings of torchtitan's benchmark of 2024."""

import itertools
import os

import torch
from llama import Llama
from sizes import MODELS, STEPS, make_parser
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

aten = torch.ops.aten
ATTENTION = (aten._scaled_dot_product_flash_attention.default, aten._scaled_dot_product_efficient_attention.default)


def selective_contexts() -> tuple:
    """Keep the result of attention and of every other product, which are the query, value, gate and down ones."""
    turns = {recomputing: itertools.cycle([True, False]) for recomputing in (False, True)}

    def decide(context, operator, *args, **kwargs) -> CheckpointPolicy:
        keep = next(turns[context.is_recompute]) if operator == aten.mm.default else operator in ATTENTION
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(decide)


parser = make_parser(__doc__)
parser.add_argument("--compile", action="store_true", help="compile each layer")
options = parser.parse_args()
sizes = MODELS[options.model]
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
distributed.init_process_group("nccl")

with torch.device("meta"):
    model = Llama(sizes)
precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for index in range(sizes.layers):
    layer = checkpoint_wrapper(model.layers[index], context_fn=selective_contexts, preserve_rng_state=False)
    model.layers[index] = torch.compile(layer, fullgraph=True) if options.compile else layer
    fully_shard(model.layers[index], mp_policy=precision, reshard_after_forward=index + 1 < sizes.layers)
# The source passes True here, which the torch of its time ignored for the outermost module.
fully_shard(model, mp_policy=precision, reshard_after_forward=False)
model.to_empty(device="cuda")
with torch.no_grad():
    for parameter in model.parameters():
        parameter.to_local().normal_(std=0.02)

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, foreach=True)
for _ in range(STEPS):
    ids, labels = torch.randint(sizes.vocabulary, (2, options.batch, options.tokens)).cuda()
    optimizer.zero_grad()
    logits = model(ids)
    loss = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
    del logits
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
distributed.destroy_process_group()
