"""Makes NCCL calls that differ from rank to rank, and are correct."""

import torch
import torch.distributed as dist
from support.nccl import ones, start_nccl
from support.prelude import result

rank = start_nccl()
uneven = [ones(1), ones(3)]
dist.all_gather(uneven, ones(1 + 2 * rank) * rank)
for _ in range(2):
    swapped = ones()
    ops = [
        dist.P2POp(dist.irecv, swapped, 1 - rank),
        dist.P2POp(dist.isend, ones() * rank, 1 - rank),
    ]
    [work.wait() for work in dist.batch_isend_irecv(ops)]
for call in (dist.send, dist.recv) if rank else (dist.recv, dist.send):
    call(ones(), 1 - rank)
torch.cuda._sleep(4_000_000_000 * rank)  # the other rank's calls wait in its queue
for _ in range(100):
    dist.all_reduce(ones(), async_op=True).wait()
dist.all_gather_object([None, None], "x" * rank)
result(*uneven, swapped)
dist.destroy_process_group()
