"""A student in DDP learns from a frozen teacher that is not wrapped."""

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

teacher = nn.Sequential(nn.Linear(12, 64), nn.GELU(), nn.Linear(64, 4)).to(device).eval().requires_grad_(False)
student = DDP(nn.Linear(12, 4).to(device))
optimizer = torch.optim.Adam(student.parameters(), lr=1e-2)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        x, y = x.to(device), y.to(device)
        with torch.no_grad():
            targets = F.softmax(teacher(x) / 2, dim=1)
        logits = student(x)
        loss = F.cross_entropy(logits, y) + 4 * F.kl_div(
            F.log_softmax(logits / 2, dim=1), targets, reduction="batchmean"
        )
        loss.backward()
        optimizer.step()

dist.destroy_process_group()
