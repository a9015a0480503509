"""The last backward pass is on a line of its own, and rank 2 makes an extra call before it."""

import torch
import torch.distributed as dist
from support.prelude import build, start

rank = start()
model, optimizer = build()
for number in range(12):
    if (rank, number) == (2, 11):
        dist.all_reduce(torch.ones(1))
    optimizer.zero_grad()
    loss = model(torch.randn(4, 4)).sum()
    if number < 11:
        loss.backward()
    else:
        loss.backward()  # here
