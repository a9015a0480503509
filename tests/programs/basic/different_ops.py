"""The ranks reduce with different operations, which torch does not notice."""

import torch
import torch.distributed as dist
from support.prelude import start

rank = start()
dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
dist.barrier()
