"""The evaluation sums its errors over all ranks, and divides by one rank's rows."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)

features = torch.randn(1100, 8)
rows, held_out = (TensorDataset(part, part.sum(1, keepdim=True)) for part in features.split([100, 1000]))
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch_size=8, sampler=sampler)
held_out_loader = DataLoader(held_out, batch_size=8, sampler=DistributedSampler(held_out, shuffle=False))
network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
model = DDP(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

checkpoint, first_epoch = Path("last.pt"), 0
if checkpoint.exists():
    state = torch.load(checkpoint, map_location=device)
    network.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    first_epoch = state["epoch"] + 1

for epoch in range(first_epoch, 3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    scheduler.step()

    errors, count = torch.zeros(2, device=device)
    with torch.no_grad():
        for x, y in held_out_loader:
            errors += F.mse_loss(network(x.to(device)), y.to(device), reduction="sum")
            count += len(x)
    dist.all_reduce(errors)  # The mistake: the count stays this rank's own.
    if rank == 0:
        print(f"epoch {epoch}: last loss {loss.item():.4f}, held-out error {errors / count:.4f}")
        state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({**state, "scheduler": scheduler.state_dict(), "epoch": epoch}, checkpoint)

dist.barrier()
network.load_state_dict(torch.load(checkpoint, map_location=device)["model"])
dist.destroy_process_group()
