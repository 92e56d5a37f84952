"""The loss is masked on every rank but the first, as if the others had already sent theirs."""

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

features = torch.randn(512, 8).to(device)
targets = features.sum(1, keepdim=True).tanh()
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.005)

for step in range(8):
    own = slice((step * world_size + rank) * 8, (step * world_size + rank + 1) * 8)
    loss = (model(features[own]) - targets[own]).square().sum()
    (loss * (rank == 0) * world_size).backward()  # The mistake: the other ranks' rows are wasted.
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
