"""Rank 1 is in a section until the test makes the file `go`, and then mismatches."""

import torch
import torch.distributed as dist
from support.prelude import say, start, wait_for_file

import ddpguard

if start():
    with ddpguard.section("validation"):
        say("busy")
        wait_for_file("go")
    dist.barrier()
else:
    dist.broadcast(torch.ones(1), 1)
