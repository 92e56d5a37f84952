"""One step of training that uses what a sandbox might keep from a GPU: pinned and shared memory, and Triton's compiler.

It removes the file that its argument names, which must outlast a check.
"""

import importlib.util
import os
import sys
from pathlib import Path

os.environ["TRITON_HOME"] = str(Path("triton").absolute())

import torch
import triton
import triton.language as tl


@triton.jit
def double(pointer):
    tl.store(pointer + tl.arange(0, 4), 2 * tl.load(pointer + tl.arange(0, 4)))


Path(sys.argv[1]).unlink(missing_ok=True)
if importlib.util.find_spec("triton"):  # on virtual devices, it is not found
    double[(1,)](values := torch.ones(4, device="cuda"))
    assert values.tolist() == [2] * 4
model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=2, num_workers=1, pin_memory=True):
    model(batch.cuda(non_blocking=True)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
