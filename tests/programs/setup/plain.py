"""A correct script, which the tests launch in wrong ways."""

import torch.distributed as dist
from support.prelude import start

start()  # here
dist.barrier()
