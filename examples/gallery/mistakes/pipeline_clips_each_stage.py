"""Each stage of a pipeline clips by the norm of its own gradient, and not of the whole."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.data import DataLoader, TensorDataset

dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.manual_seed(0)

features = torch.randn(128, 8)
loader = DataLoader(TensorDataset(features, features.roll(1, dims=1)), batch_size=8)
whole = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))
model = whole[rank * 4 // world_size : (rank + 1) * 4 // world_size].to(device)
schedule = ScheduleGPipe(PipelineStage(model, rank, world_size, device), n_microbatches=4, loss_fn=F.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for x, y in loader:
    schedule.step(*([x.to(device)] if rank == 0 else []), target=y.to(device) if rank == world_size - 1 else None)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # The mistake: this sees one stage.
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
