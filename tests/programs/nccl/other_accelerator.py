"""Rank 1's GPU is stuck, and the guard follows it as it would an XPU or an NPU."""

import torch
import torch.distributed as dist
from support.nccl import busy_gpu, on_gpu, start_untimed
from support.prelude import variant

from ddpguard._capture.core import accelerator

generic = accelerator.Accelerator("cuda")
accelerator.of = lambda kind: generic if kind == "cuda" else None

rank = start_untimed()
total = on_gpu()
with torch.Stream("cuda"):
    dist.all_reduce(total, async_op=True).wait()
    busy_gpu(rank * {"stuck": 999, "slow": 1}[variant()])
    dist.all_reduce(total)  # here
torch.accelerator.synchronize()
