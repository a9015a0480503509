"""A correct job that says that it is up, and never ends."""

import torch.distributed as dist
from support.prelude import say, start, wait_for_file

start()
dist.barrier()
say("up")
wait_for_file("never")
