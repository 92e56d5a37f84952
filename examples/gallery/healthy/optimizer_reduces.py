"""The optimizer itself reduces the gradient, steps each rank's shard, and gathers the weights."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)


class ShardedNormalizedSGD(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            shard = torch.empty_like(parameter.chunk(world_size)[rank])
            dist.reduce_scatter_tensor(shard, parameter.grad, op=dist.ReduceOp.AVG)
            squares = shard.square().sum()
            dist.all_reduce(squares)
            stepped = parameter.chunk(world_size)[rank] - self.defaults["lr"] * shard / (1 + squares.sqrt())
            dist.all_gather_into_tensor(parameter.data, stepped)


features = torch.randn(128, 8)
dataset = TensorDataset(features, features @ torch.randn(8, 4))
loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset, shuffle=False))
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(device)
optimizer = ShardedNormalizedSGD(model.parameters(), {"lr": 0.05})

for x, y in loader:
    F.mse_loss(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
