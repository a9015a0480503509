"""After 200 calls, rank 1 makes the fault whose code is the variant."""

import itertools
import os
import signal
import time

import torch
import torch.distributed as dist
from support.prelude import start, variant

import ddpguard

rank, OPS = start(), (dist.ReduceOp.SUM, dist.ReduceOp.MAX)
rare = dist.new_group()
for number in itertools.count():
    time.sleep(0.02)
    dist.all_reduce(torch.ones(1))
    if number == 200:
        if variant() == "collective-mismatch":
            dist.all_reduce(torch.ones(1), OPS[rank == 1], rare)
        elif variant() == "values-differ":
            ddpguard.assert_same(is_second=rank == 1)
        elif variant() == "rank-died" and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        elif variant() == "deadlock" and rank == 1:
            dist.all_reduce(torch.ones(1), group=rare)
