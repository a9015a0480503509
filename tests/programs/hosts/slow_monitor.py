"""Rank 1 raises, and the monitor of rank 2 starts only when the test makes `go`."""

import os

import torch.distributed as dist
from support.prelude import start

from ddpguard._linux import own_processes

if os.environ["RANK"] == "2":
    may_go = f"lambda: os.path.exists({os.path.abspath('go')!r})"
    pause = f"import time; [time.sleep(0.02) for _ in iter({may_go}, True)];"
    own_processes._PROGRAM = pause + own_processes._PROGRAM
rank = start()
dist.barrier()
assert rank != 1, "no data"
dist.barrier()
