"""A contrastive loss gathers its negatives from all ranks, with their gradients."""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)

features = torch.randn(128, 8)
dataset = TensorDataset(features, features + 0.3 * torch.randn(128, 8))
loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset, shuffle=False))
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for x, y in loader:
    queries, keys = F.normalize(model(torch.cat([x, y]).to(device)), dim=1).chunk(2)
    labels = torch.arange(len(x), device=device) + rank * len(x)
    F.cross_entropy(queries @ torch.cat(differentiable.all_gather(keys)).T / 0.2, labels).backward()
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
