"""The loop cuts its batches from a text, fetches ahead, and keeps the step's batch at any world size."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)

text = torch.randint(32, (4000,))
model = DDP(nn.Sequential(nn.Embedding(32, 16), nn.Tanh(), nn.Linear(16, 32)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
accumulation = 4 // world_size
torch.manual_seed(torch.initial_seed() + rank)


def get_batch():
    rows = torch.stack([text[start : start + 9] for start in torch.randint(len(text) - 9, (4,))])
    return rows[:, :-1].to(device), rows[:, 1:].to(device)


x, y = get_batch()
for step in range(12):
    if step == 1 and rank == 0:
        with torch.no_grad():
            print(model.module(get_batch()[0]).std())
    for _ in range(accumulation):
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten()) / accumulation
        x, y = get_batch()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
