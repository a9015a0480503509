"""Trains before, during and after an outage of the run folder's file system."""

import os

import torch
import torch.distributed as dist
from support.prelude import say, start, variant, wait_for_file

rank = start()
dist.barrier()
say("running")
wait_for_file("outage")
for number in range(9000):  # each page of the ring is written
    dist.barrier()
    if number % 3000 == 0:
        eval(compile("dist.all_reduce(torch.ones(1))", f"site{number}.py", "eval"))
say("trained")
if variant() == "then_mismatch":
    dist.barrier() if rank else dist.broadcast(torch.ones(1), 1)
dist.destroy_process_group()
os.write(1, b"finished\n")
