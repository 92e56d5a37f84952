"""Ranks that split each layer between them are given different rows."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)

mesh = init_device_mesh("cuda", (world_size // 2, 2), mesh_dim_names=("outer", "inner"))
outer, inner = mesh["outer"], mesh["inner"]

features = torch.randn(128, 8)
dataset = TensorDataset(features, features @ torch.randn(8, 4))
loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset, shuffle=False))  # The mistake.
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(device)
parallelize_module(model, inner, {"0": ColwiseParallel(), "2": RowwiseParallel()})
fully_shard(model, mesh=outer)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for x, y in loader:
    F.mse_loss(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
