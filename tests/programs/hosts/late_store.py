"""Rank 0, which serves the store, comes when the test makes `go`, and then raises."""

import os

import torch.distributed as dist
from support.prelude import say, start, wait_for_file

if os.environ["RANK"] == "0":
    wait_for_file("go")
say("arrived")
rank = start()
dist.barrier()
assert rank, "no data"
dist.barrier()
