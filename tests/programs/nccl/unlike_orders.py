"""Makes calls whose order or number differs between the ranks, in ways that NCCL allows."""

import torch
import torch.distributed as dist
from support.nccl import (
    batch,
    connect_pair,
    finish,
    late_gpu,
    late_host,
    on_gpu,
    start_nccl,
    warm_groups,
)

rank = start_nccl()
peer, groups, side = 1 - rank, warm_groups(2), torch.cuda.Stream()
connect_pair()
batch((dist.isend, on_gpu(), peer), (dist.irecv, on_gpu(), peer))


def asynchronous_calls(one, other, be_late):
    works = [dist.all_reduce(one, group=groups[rank], async_op=True)]
    be_late()
    works.append(dist.all_reduce(other, group=groups[peer], async_op=True))
    for work in works:
        work.wait()
    return 2, 2


def awaited_in_another_stream(one, other, be_late):
    """On rank 0 the second call runs at once, though it is awaited behind the first."""
    if rank == 0:
        dist.all_reduce(one, group=groups[0])
        with torch.cuda.stream(side):
            work = dist.all_reduce(other, group=groups[1], async_op=True)
        work.wait()
    else:
        be_late()
        dist.all_reduce(other, group=groups[1])
        dist.all_reduce(one, group=groups[0])
    return 2, 2


def empty_call(one, other, be_late):
    if rank == 0:
        dist.all_reduce(on_gpu(count=0))
    be_late()
    dist.all_reduce(one)
    return 2, 1


def batched_and_not(one, other, be_late):
    """The two kinds have different communicators, so the second message can overtake the first."""
    longer = on_gpu(rank, 3)
    if rank == 0:
        works = [dist.isend(one, 1), *dist.batch_isend_irecv([dist.P2POp(dist.isend, longer, 1)])]
    else:
        works = dist.batch_isend_irecv([dist.P2POp(dist.irecv, longer, 0)])
        be_late()
        works.append(dist.irecv(one, 0))
    for work in works:
        work.wait()
    assert longer.tolist() == [0, 0, 0]
    return 1, 1


for way in asynchronous_calls, awaited_in_another_stream, empty_call, batched_and_not:
    for be_late in late_host, late_gpu:
        one, other = on_gpu(), on_gpu()
        torch.cuda.synchronize()
        expected = way(one, other, be_late if rank == 1 else lambda: None)
        assert (one.item(), other.item()) == expected
finish()
