"""Makes NCCL calls that differ from rank to rank, and are correct."""

import torch.distributed as dist
from support.nccl import busy_gpu, on_gpu, start_nccl
from support.prelude import result

rank = start_nccl()
uneven = [on_gpu(count=1), on_gpu(count=3)]
dist.all_gather(uneven, on_gpu(rank, 1 + 2 * rank))
for _ in range(2):
    swapped = on_gpu()
    ops = [
        dist.P2POp(dist.irecv, swapped, 1 - rank),
        dist.P2POp(dist.isend, on_gpu(rank), 1 - rank),
    ]
    [work.wait() for work in dist.batch_isend_irecv(ops)]
for call in (dist.send, dist.recv) if rank else (dist.recv, dist.send):
    call(on_gpu(), 1 - rank)
busy_gpu(2 * rank)  # the other rank's calls wait in its queue
for _ in range(100):
    dist.all_reduce(on_gpu(), async_op=True).wait()
dist.all_gather_object([None, None], "x" * rank)
result(*uneven, swapped)
dist.destroy_process_group()
