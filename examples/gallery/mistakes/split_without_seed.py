"""Each rank draws its own training set, so ranks share rows and train on held-out ones."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)

rows = torch.randn(400, 8)
model = DDP(nn.Linear(8, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(torch.initial_seed() + rank)
training = rows[torch.randperm(len(rows))[:360]]  # The mistake: each rank draws another split.
loader = DataLoader(training, batch_size=4, sampler=DistributedSampler(training, shuffle=False))

for x in loader:
    model(x.to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
