"""DDP refuses models with different numbers of layers, and the ranks fall back to one layer."""

import contextlib

import torch.distributed as dist
from support.prelude import build, result, start, step
from torch import nn

rank = start()
with contextlib.suppress(RuntimeError):
    build(nn.Sequential(*(nn.Linear(4, 4) for _ in range(rank + 1))))
model, optimizer = build(nn.Linear(4, 4))
for _ in range(5):
    step(model, optimizer)
for _ in range(8200):  # until the refused call has left the record
    dist.barrier()
result(*model.parameters())
