"""Something goes wrong on the side, and later the ranks really disagree."""

import contextlib
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from support.prelude import build, start, step, variant

import ddpguard

rank = start()
side = dist.new_group()
if variant() == "caught_timeout" and rank == 0:
    with contextlib.suppress(RuntimeError):
        dist.monitored_barrier(side, timedelta(seconds=0.1))
elif variant() == "toggled":
    ddpguard.install(disable=True)
    dist.barrier()
    ddpguard.install(disable=False)
elif variant() == "broken_lines":
    sys.modules["ddpguard._capture.core.callsites"].CallSites.number = None
model, optimizer = build()
for _ in range(3):
    step(model, optimizer)
dist.barrier() if rank else dist.broadcast(torch.ones(1), 1)
