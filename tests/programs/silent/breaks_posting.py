"""Breaks the posting of the checks' results on rank 1, and then mismatches."""

import torch
import torch.distributed as dist
from support.prelude import build, start, step, training_state

from ddpguard._capture.core.state import guard
from ddpguard._capture.training.state import TrainingState

rank = start()
model, optimizer = build()
if rank:
    TrainingState._snapshot = None
for _ in range(4):
    step(model, optimizer)
training_state().publish(guard.recorder, at_once=True)
dist.all_reduce(torch.ones(1 + rank))  # here
