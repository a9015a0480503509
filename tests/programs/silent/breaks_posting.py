"""Breaks the posting of the checks' results on rank 1, and then mismatches."""

import torch
import torch.distributed as dist
from support.prelude import build, start, step

from ddpguard._capture.training import state

rank = start()
model, optimizer = build()
if rank:
    state.State._snapshot = None
for _ in range(4):
    step(model, optimizer)
state.current().publish(at_once=True)
dist.all_reduce(torch.ones(1 + rank))  # here
