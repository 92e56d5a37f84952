"""The loop divides the loss by the accumulation steps, which accelerate does as well.

accelerate launch --multi_gpu --num_processes 2 accumulation_divided_twice.py
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)

features = torch.randn(128, 12)
dataset = TensorDataset(features, features[:, :4].argmax(dim=1))
loader = DataLoader(dataset, batch_size=8, shuffle=True)

model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for epoch in range(2):
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = F.cross_entropy(model(x), y)
            loss = loss / accelerator.gradient_accumulation_steps  # The mistake: backward() divides too.
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")

accelerator.end_training()
