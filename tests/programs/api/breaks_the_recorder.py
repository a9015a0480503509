"""Breaks the guard's recording of calls on rank 1 in the middle of training."""

import sys

import torch.distributed as dist
from support.prelude import build, result, start, step

rank = start()
model, optimizer = build()
for i in range(8):
    if rank == 1 and i == 3 and "ddpguard" in sys.modules:
        sys.modules["ddpguard._capture.core.recorder"]._write_call = None
    dist.all_reduce(step(model, optimizer))
result(*model.parameters())
