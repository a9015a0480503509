"""A correct job that never ends."""

import time

import torch
import torch.distributed as dist
from support.prelude import say, start

rank = start()
dist.barrier()
say("running")
while True:
    dist.all_reduce(torch.ones(1))
    time.sleep(0.01)
