"""Rank 0 says that it waits for rank 1, which comes when the test makes `go`."""

import torch.distributed as dist
from support.prelude import say, start, wait_for_file

rank = start()
dist.barrier()
if rank == 1:
    wait_for_file("go")
else:
    say("waiting")
dist.barrier()
