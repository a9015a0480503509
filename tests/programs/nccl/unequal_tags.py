"""Gives the two sides of a message different tags, which NCCL ignores under any of its names."""

import torch.distributed as dist
from support.nccl import connect_pair, finish, late_gpu, late_host, on_gpu, start_nccl

rank = start_nccl(backend="nccl-legacy")
connect_pair()
for be_late in late_host, late_gpu:
    message = on_gpu(rank)
    if rank == 1:
        be_late()
        dist.send(message, 0, tag=1)
    else:
        dist.recv(message, 1, tag=2)
    dist.barrier()
    assert message.item() == 1
finish()
