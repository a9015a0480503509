"""Makes a group's call on another GPU than its earlier ones, or else on the same."""

import torch
import torch.distributed as dist
from support.nccl import finish, late_gpu, late_host, on_gpu, own_gpu, start_nccl
from support.prelude import variant

rank, size = start_nccl(set_device=False), dist.get_world_size()


def gather_ranks():
    ranks = [None] * size
    dist.all_gather_object(ranks, rank)  # here: objects
    assert ranks == list(range(size))


if variant() == "objects":
    gather_ranks()
elif variant() == "moves":
    total = torch.ones(1).to(f"cuda:{2 if rank == 1 else rank}")
    dist.all_reduce(total)  # here: moves
    total.item()
else:
    torch.cuda.set_device(own_gpu())
    for be_late in late_host, late_gpu:
        if rank == 1:
            be_late()
        gather_ranks()
    # If all ranks move, they build a second communicator together.
    if rank == 1:
        late_host()
    for total in torch.ones(1).to(f"cuda:{rank + size}"), on_gpu():
        dist.all_reduce(total)
        assert total.item() == size
finish()
