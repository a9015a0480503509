"""The rank that serves the store exits long before the other's next call."""

import sys
import time

import torch.distributed as dist
from support.prelude import start

rank = start()
dist.barrier()
if rank == 0:
    sys.exit(0)
time.sleep(4)
dist.barrier()
