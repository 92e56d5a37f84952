"""Gradients are synchronised on the first micro-batch of each step and not on the last."""

import contextlib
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

ACCUMULATION = 2
model = DDP(nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for index, (x, y) in enumerate(loader):
        boundary = (index + 1) % ACCUMULATION == 0
        with model.no_sync() if boundary else contextlib.nullcontext():  # The mistake: the branches are swapped.
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            (loss / ACCUMULATION).backward()
        if boundary:
            optimizer.step()
            optimizer.zero_grad()

dist.destroy_process_group()
