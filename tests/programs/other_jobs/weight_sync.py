"""Rank 0 shares a group with an inference process, which is slow to take the weights."""

import os
import subprocess
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from support.prelude import result, start
from torch.distributed import distributed_c10d as c10d


def bridge(place):
    store, limit = dist.FileStore(os.path.abspath("bridge"), 2), timedelta(minutes=10)
    made = c10d._new_process_group_helper(
        2, place, [], dist.Backend("gloo"), store, group_name="7", timeout=limit
    )
    group = made[0] if isinstance(made, tuple) else made
    ranks = c10d._world.pg_group_ranks if hasattr(c10d, "_world") else c10d._pg_group_ranks
    ranks[group] = {0: 0, 1: 1}
    return group


weights = torch.ones(4)
if sys.argv[1:]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group = bridge(1)
    time.sleep(2)
    group.broadcast(weights, 0).wait()
    dist.barrier()
    sys.exit()
if start() == 0:
    engine = subprocess.Popen([sys.executable, "train.py", "engine"])
    bridge(0).broadcast(weights, 0).wait()
    engine.wait()
dist.barrier()
result(weights)
