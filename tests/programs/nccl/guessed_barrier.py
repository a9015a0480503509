"""A barrier comes before any tensor, so torch guesses its GPU: wrongly for rank 1, unless told."""

import os

import torch
import torch.distributed as dist
from support.prelude import start, variant

rank = start("nccl", **({} if variant() == "wrong" else {"device_id": 2 * int(os.environ["RANK"])}))
torch.cuda.set_device(2 * rank)
dist.barrier()
total = torch.ones(1).cuda()
dist.all_reduce(total)  # here
total.item()
