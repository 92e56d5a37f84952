"""A learned temperature is in the optimizer but not in DDP, so each rank learns its own."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)

features = torch.randn(128, 12)
dataset = TensorDataset(features, features[:, :4].argmax(dim=1))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)

model = DDP(nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4)).to(device))
log_scale = nn.Parameter(torch.zeros((), device=device))  # The mistake: nothing synchronises its gradient.
optimizer = torch.optim.SGD([*model.parameters(), log_scale], lr=0.1)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        logits = model(x.to(device)) * log_scale.exp()
        loss = F.cross_entropy(logits, y.to(device))
        loss.backward()
        optimizer.step()

dist.destroy_process_group()
