"""Every GPU is busy for long with calls queued behind, so no rank waits for another."""

import torch.distributed as dist
from support.nccl import busy_gpu, finish, on_gpu, start_untimed

start_untimed()
total = on_gpu()
busy_gpu(5)
for _ in range(3):
    dist.all_reduce(total)
assert total.item() == 8
finish()
