"""Asserts that five steps are queued while the GPU is still busy with earlier work."""

import torch
import torch.distributed as dist
from support.nccl import start_nccl
from support.prelude import build, step
from torch import nn

rank = start_nccl()
model, optimizer = build(nn.Linear(4, 1).cuda())
for _ in range(15):  # DDP synchronises while it times its first steps
    dist.all_reduce(step(model, optimizer))
torch.cuda.synchronize()
busy = torch.cuda.Event()
torch.cuda._sleep(10_000_000_000)
busy.record()
for _ in range(5):
    dist.all_reduce(step(model, optimizer))
assert not busy.query()
dist.destroy_process_group()
