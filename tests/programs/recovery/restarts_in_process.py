"""One rank raises while the other waits. Both drop their group, and start over."""

import os
import time

import torch
import torch.distributed as dist
from support.prelude import result, start

rank = int(os.environ["RANK"])
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank == 0)


def train(attempt):
    keys = dist.PrefixStore(str(attempt), store)
    start(store=keys, rank=rank, world_size=2)
    total = torch.ones(1)
    for step in range(4):
        if (attempt, rank, step) == (0, 1, 2):
            time.sleep(1)
            raise MemoryError
        dist.all_reduce(total)
    return total


for attempt in range(2):
    try:
        result(train(attempt))
    except (MemoryError, RuntimeError):
        dist.destroy_process_group()
