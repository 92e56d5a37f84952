"""A contrastive loss gathers negatives with all_gather, through which no gradient flows back."""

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

features = torch.randn(128, 8)
dataset = TensorDataset(features, features + 0.3 * torch.randn(128, 8))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)

model = DDP(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        queries, keys = F.normalize(model(torch.cat([x, y]).to(device)), dim=1).chunk(2)
        if dist.get_world_size() > 1:
            gathered = [torch.empty_like(keys) for _ in range(dist.get_world_size())]
            dist.all_gather(gathered, keys)  # The mistake: the gathered keys are cut off from the graph.
            keys = torch.cat(gathered)
        labels = torch.arange(len(x), device=device) + dist.get_rank() * len(x)
        loss = F.cross_entropy(queries @ keys.T / 0.2, labels)
        loss.backward()
        optimizer.step()

dist.destroy_process_group()
