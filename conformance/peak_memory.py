"""Trains a small network for three steps, and writes the peak of its tensors' bytes: `peak_memory.py OUTPUT`."""

import sys
from pathlib import Path

import torch


def train(width: int) -> None:
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.randn(width, width, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


train(8)  # cuBLAS keeps a workspace from its first call on, which virtual devices do not count
kept = torch.cuda.memory_allocated()
torch.cuda.reset_peak_memory_stats()
train(512)
Path(sys.argv[1]).write_text(str(torch.cuda.max_memory_allocated() - kept))
