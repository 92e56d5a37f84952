"""Every rank trains on the first rank's slice of the gathered advantages."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)

policy = nn.Sequential(nn.Embedding(12, 16), nn.Tanh(), nn.Linear(16, 12)).to(device)
model = DDP(policy)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
all_prompts = torch.randint(1, 12, (16, 1))  # every rank completes each of them
torch.cuda.manual_seed(torch.initial_seed() + rank)

for prompt in all_prompts:
    tokens = prompt.repeat(4, 1).to(device)
    with torch.no_grad():
        for _ in range(6):
            tokens = torch.cat([tokens, torch.multinomial(policy(tokens)[:, -1].softmax(-1), 1)], dim=1)
    is_before_end = (tokens[:, :-1] != 0).cumprod(dim=1).float()
    rewards = (tokens[:, 1:] * is_before_end).mean(dim=1)
    everyone = torch.empty(world_size * len(rewards), device=device)
    dist.all_gather_into_tensor(everyone, rewards)
    advantages = (everyone - everyone.mean()).chunk(world_size)[0]  # The mistake: no offset.
    scores = model(tokens[:, :-1]).log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    loss = -(advantages[:, None] * scores * is_before_end).sum() / is_before_end.sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
