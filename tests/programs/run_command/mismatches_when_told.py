"""Mismatches once the test has made the file `go`."""

import torch
import torch.distributed as dist
from support.prelude import say, start, wait_for_file

rank = start()
say("running")
wait_for_file("go")
dist.barrier() if rank else dist.broadcast(torch.ones(1), 1)
