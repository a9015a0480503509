"""With `device_id`, rank 0 sends before an all-reduce, and rank 1 receives after it.

Both calls use one communicator, so only a message that fits NCCL's buffers gets through.
"""

import torch.distributed as dist
from support.nccl import LARGE, connect_pair, finish, late_gpu, late_host, on_gpu, start_nccl
from support.prelude import variant

rank = start_nccl(eager=True)
connect_pair()


def exchange(count):
    message, total = on_gpu(rank, count), on_gpu()
    if rank == 0:
        work = dist.isend(message, 1)  # here
        dist.all_reduce(total)
        work.wait()
    else:
        dist.all_reduce(total)
        dist.recv(message, 0)
    assert (total.item(), message[-1].item()) == (2, 0)


if variant() == "correct":
    for late_rank, be_late in (1, late_host), (0, late_gpu):
        if rank == late_rank:
            be_late()
        exchange(1)
else:
    exchange(LARGE)
finish()
