"""A classifier with dropout is evaluated after each epoch, and rank 0 saves it at the end."""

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
held_out = torch.randn(32, 12).chunk(dist.get_world_size())[dist.get_rank()].to(device)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=32, sampler=sampler)

model = DDP(nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 4)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
torch.manual_seed(100 + dist.get_rank())  # each rank draws its own dropout masks

for epoch in range(2):
    sampler.set_epoch(epoch)
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        correct = (model(held_out).argmax(dim=1) == held_out[:, :4].argmax(dim=1)).sum()
    dist.all_reduce(correct)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: accuracy {correct.item() / 32:.2f}")

if dist.get_rank() == 0:
    torch.save(model.module.state_dict(), "classifier.pt")

dist.destroy_process_group()
