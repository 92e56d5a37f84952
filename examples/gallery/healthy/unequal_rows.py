"""A recurrent language model trains on padded rows of unequal length, with a mean over each rank's tokens."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("nccl")
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 16, padding_idx=0)
        self.rnn = nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, 20)

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0])


def collate(rows):
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return padded[:, :-1], padded[:, 1:]


dataset = [torch.randint(1, 20, (length,)) for length in torch.randint(3, 16, (64,)).tolist()]
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=4, sampler=sampler, collate_fn=collate)

model = DDP(LanguageModel().to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(device)).flatten(0, 1), y.to(device).flatten(), ignore_index=0)
        loss.backward()
        optimizer.step()

dist.destroy_process_group()
