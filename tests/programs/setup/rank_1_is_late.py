"""Rank 1 sets up only once the test has made the file `go`."""

import os

import torch.distributed as dist
from support.prelude import start, wait_for_file

if os.environ["RANK"] == "1":
    wait_for_file("go")  # here
start()
dist.barrier()
