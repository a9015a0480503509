"""Exchanges messages wrongly in the way that the variant names, or rightly in all those ways."""

import itertools

import torch
import torch.distributed as dist
from support.nccl import (
    LARGE,
    batch,
    connect_pair,
    finish,
    late_gpu,
    late_host,
    on_gpu,
    start_nccl,
    warm_groups,
)
from support.prelude import variant

rank = start_nccl()
peer, is_wrong = 1 - rank, variant() != "correct"


def cold(group, be_late):
    ours, theirs = on_gpu(rank), on_gpu(-1)
    be_late()
    if rank == 0 or is_wrong:
        dist.recv(theirs, peer, group)  # here: cold
        dist.send(ours, peer, group)
    else:
        dist.send(ours, peer, group)
        dist.recv(theirs, peer, group)
    assert theirs.item() == peer


def warm(group, be_late):
    connect_pair(group)
    ours, theirs = on_gpu(rank), on_gpu(-1)
    be_late()
    if rank == 0 or is_wrong:
        works = [dist.irecv(theirs, peer, group), dist.isend(ours, peer, group)]  # here: warm
    else:
        works = [dist.isend(ours, peer, group), dist.irecv(theirs, peer, group)]
    for work in works:
        work.wait()
    assert theirs.item() == peer


def large(group, be_late):
    connect_pair(group)
    ours, theirs = on_gpu(rank, LARGE), on_gpu(-1, LARGE)
    be_late()
    if rank == 0 or is_wrong:
        dist.send(ours, peer, group)  # here: large
        dist.recv(theirs, peer, group)
    else:
        dist.recv(theirs, peer, group)
        dist.send(ours, peer, group)
    assert theirs[-1].item() == peer


def half_batched(group, be_late):
    message = on_gpu(rank)
    be_late()
    if rank == 1:
        batch((dist.irecv, message, peer), group=group)
    elif is_wrong:
        dist.send(message, peer, group)  # here: half_batched
    else:
        batch((dist.isend, message, peer), group=group)
    assert message.item() == 0


def unanswered(group, be_late):
    connect_pair(group)
    message = on_gpu(rank)
    be_late()
    if rank == 0:
        dist.recv(message, peer, group)  # here: unanswered
    elif not is_wrong:
        dist.send(message, peer, group)
    dist.barrier()
    assert message.item() == 1


def unawaited(group, be_late):
    extra, total = on_gpu(), on_gpu()
    be_late()
    if rank == 0 or not is_wrong:
        dist.all_reduce(extra, group=group, async_op=True)  # here: unawaited
    torch.cuda.synchronize()
    dist.all_reduce(total)
    assert total.item() == 2


def on_time():
    pass


if is_wrong:
    globals()[variant()](*warm_groups(1), on_time)
else:
    exchanges = [cold, warm, large, half_batched, unanswered, unawaited]
    for exchange, be_late in zip(exchanges, itertools.cycle([late_host, late_gpu])):
        exchange(*warm_groups(1), be_late if rank == 1 else on_time)
finish()
