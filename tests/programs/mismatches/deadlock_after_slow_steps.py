"""Both ranks receive first, after some slow steps."""

import time

import torch
import torch.distributed as dist
from support.prelude import build, start, step

rank = start()
model, optimizer = build()
for _ in range(8):
    time.sleep(0.6)
    step(model, optimizer)
dist.recv(torch.ones(1), 1 - rank)  # here
