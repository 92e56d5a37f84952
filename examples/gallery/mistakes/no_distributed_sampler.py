"""Every rank trains on the same batches, because the loader does not shard the data."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

dist.init_process_group("nccl")
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)

features = torch.randn(128, 12)
dataset = TensorDataset(features, features[:, :4].argmax(dim=1))
loader = DataLoader(dataset, batch_size=8, shuffle=True)  # The mistake: there is no distributed sampler.

model = DDP(nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _ in range(2):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()

dist.destroy_process_group()
