"""The ranks reduce with different operations, and say that they got to the end."""

import torch
import torch.distributed as dist
from support.prelude import say, start

rank = start()
dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
dist.barrier()
dist.destroy_process_group()
say("finished")
