"""A correct job of one barrier."""

import torch.distributed as dist
from support.prelude import start

start()
dist.barrier()
