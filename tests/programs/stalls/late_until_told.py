"""Rank 1 is late until the test makes the file `go`, and the job ends at `end`."""

import torch.distributed as dist
from support.prelude import start, wait_for_file

rank = start()
if rank == 1:
    wait_for_file("go")  # here
dist.barrier()
wait_for_file("end")
