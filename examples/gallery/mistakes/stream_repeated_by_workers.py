"""A stream is split among ranks but not among loader workers, so every batch comes twice."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

dist.init_process_group("nccl")
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)


class Stream(IterableDataset):
    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        for index in range(self.rank, 128, self.world_size):  # The mistake: each worker yields all of these.
            x = torch.randn(8, generator=torch.Generator().manual_seed(index))
            yield x, x.sum(dim=0, keepdim=True)


loader = DataLoader(Stream(dist.get_rank(), dist.get_world_size()), batch_size=8, num_workers=2)

model = DDP(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for x, y in loader:
    optimizer.zero_grad()
    loss = F.mse_loss(model(x.to(device)), y.to(device))
    loss.backward()
    optimizer.step()

dist.destroy_process_group()
