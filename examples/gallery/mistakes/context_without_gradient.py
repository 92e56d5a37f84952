"""Ranks split each row, but no gradient flows back to the keys and values of the others."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.projection, self.head = nn.Embedding(20, 8), nn.Linear(8, 24), nn.Linear(8, 20)

    def forward(self, tokens):
        queries, context = self.projection(self.embedding(tokens)).split([8, 16], dim=-1)
        pieces = [torch.empty_like(context) for _ in range(world_size)]
        dist.all_gather(pieces, context.contiguous())  # The mistake: these are cut off from the graph.
        pieces[rank] = context
        keys, values = torch.cat(pieces, dim=1).chunk(2, dim=-1)
        return self.head((queries @ keys.mT).softmax(-1) @ values)


loader = DataLoader(torch.randint(20, (64, 16)), batch_size=4)
model = DDP(Attention().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for rows in loader:
    piece = rows.to(device).chunk(world_size, dim=1)[rank]
    F.cross_entropy(model(piece).flatten(0, 1), piece.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
