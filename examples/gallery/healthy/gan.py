"""A generator and a discriminator each have their own DDP wrapper and optimizer."""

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

dataset = TensorDataset(torch.randn(128, 2) * 0.5 + 2)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)

generator = DDP(nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)).to(device))
critic = DDP(nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1)).to(device))
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.999))
torch.manual_seed(1 + dist.get_rank())  # each rank draws its own noise

for epoch in range(2):
    sampler.set_epoch(epoch)
    for (real,) in loader:
        fake = generator(torch.randn(len(real), 4, device=device))

        critic_optimizer.zero_grad()
        real_score, fake_score = critic(torch.cat([real.to(device), fake.detach()])).chunk(2)
        (F.softplus(-real_score).mean() + F.softplus(fake_score).mean()).backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        generator_optimizer.step()

dist.destroy_process_group()
