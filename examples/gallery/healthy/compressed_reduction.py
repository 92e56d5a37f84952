"""DDP sends its gradients in bf16."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)

features = torch.randn(128, 8)
dataset = TensorDataset(features, features @ torch.randn(8, 4))
loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset, shuffle=False))
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(device))
model.register_comm_hook(None, bf16_compress_hook)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for x, y in loader:
    F.mse_loss(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
