"""Installs the guard after the first step. Then rank 0 alone calls a barrier."""

from support.prelude import build, start, step
from torch.distributed import barrier

import ddpguard

rank = start()
model, optimizer = build()
step(model, optimizer)
ddpguard.install()
for i in range(5):
    step(model, optimizer)
    if rank == 0 and i == 2:
        barrier()  # here
