"""Says that it has got past its first call, and then mismatches."""

import torch
import torch.distributed as dist
from support.prelude import say, start

rank = start()
dist.barrier()
say("trained")
dist.barrier() if rank else dist.broadcast(torch.ones(1), 1)
