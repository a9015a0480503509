"""The last rank is lost. The others catch the error, and set up again without it."""

import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from support.prelude import result, variant

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), size, rank == 0)


def set_up(members):
    keys = dist.PrefixStore(str(members), store)
    limit = timedelta(seconds=20)
    dist.init_process_group("gloo", store=keys, rank=rank, world_size=members, timeout=limit)


set_up(size)
total, steps = torch.zeros(1), 0
while steps < 6:
    if steps == 3 and rank == size - 1:
        time.sleep(0.6)
        if variant() == "raises":
            raise ValueError("a bad sample")
        os.kill(os.getpid(), signal.SIGKILL) if variant() == "killed" else os._exit(0)
    try:
        dist.barrier()
        total, steps = total + 1, steps + 1
        continue
    except RuntimeError:
        pass
    dist.destroy_process_group()
    set_up(size - 1)
result(total)
dist.destroy_process_group()
