"""Rank 0 reads a tensor in a stream that it enters unseen, while a receive holds another."""

import torch
import torch.distributed as dist
from support.nccl import busy_gpu, connect_pair, finish, late_gpu, on_gpu, start_nccl

rank = start_nccl()
busy_gpu(0)
connect_pair()
message, total = on_gpu(rank), on_gpu()
torch.cuda.synchronize()
if rank == 0:
    dist.recv(message, 1)
    with torch.Stream("cuda"):
        late_gpu()
        total.item()
        dist.all_reduce(total)
else:
    dist.all_reduce(total)
    total.item()
    dist.send(message, 0)
finish()
