"""A correct job that goes on when the test makes the files `go` and `end`."""

import torch
import torch.distributed as dist
from support.prelude import say, start, wait_for_file

rank = start()
dist.barrier()
say("running")
wait_for_file("go")
dist.all_reduce(torch.ones(1))  # here
wait_for_file("end")
dist.barrier()
