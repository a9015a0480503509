"""The rank that serves the store raises."""

import torch.distributed as dist
from support.prelude import start

rank = start()
dist.barrier()
assert rank, "no data"
dist.barrier()
