"""Makes more calls, of more sizes, than the record has room for."""

import torch
import torch.distributed as dist
from support.prelude import start

start()
for size in range(9000):
    dist.all_reduce(torch.ones(size % 5000))
