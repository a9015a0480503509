"""Three ranks make calls that differ from rank to rank, and are correct."""

import time

import torch
import torch.distributed as dist
from support.prelude import result, start

rank = start()
if rank:
    dist.barrier()
if not rank:
    dist.barrier()
total = torch.ones([2, 3] if rank else [6])
dist.all_reduce(total)
objects = [None] * 3
dist.all_gather_object(objects, "x" * 100 * rank)
received = torch.empty(6)
dist.all_to_all_single(received, torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)
try:
    if rank == 1:
        dist.all_gather([torch.empty(1)], torch.ones(1))  # torch refuses it
    dist.all_reduce(total)
except (RuntimeError, ValueError):
    dist.all_reduce(total)
if rank == 0:
    for _ in range(2):
        dist.recv(torch.empty(8))
else:
    dist.send(torch.ones(4), 0)
dist.monitored_barrier()
groups = [dist.new_group([n, (n + 1) % 3]) for n in range(3)]
works = [dist.all_reduce(torch.ones(1), group=groups[rank - n], async_op=True) for n in (0, 1)]
[work.wait() for work in works]
dist.barrier()
result(total, received)
if rank == 0:
    time.sleep(1.5)  # the others have left
