"""A diffusion loss is multiplied by the number of processes, although DDP's mean is right."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator(gradient_accumulation_steps=2)
torch.manual_seed(0)
loader = DataLoader(torch.randn(256, 8), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(9, 32), nn.SiLU(), nn.Linear(32, 8))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
torch.cuda.manual_seed(torch.initial_seed() + accelerator.process_index)

for clean in loader:
    with accelerator.accumulate(model):
        noise, time = torch.randn_like(clean), torch.rand(len(clean), 1, device=clean.device)
        noisy = (1 - time) * clean + time * noise
        loss = F.mse_loss(model(torch.cat([noisy, time], dim=1)), noise)
        accelerator.backward(loss * accelerator.num_processes)  # The mistake.
        optimizer.step()
        optimizer.zero_grad()
