"""With `device_id`, groups are split from the default one, which takes all of its ranks."""

import torch.distributed as dist
from support.nccl import finish, late_gpu, late_host, on_gpu, start_nccl
from support.prelude import variant

rank, size = start_nccl(eager=True), dist.get_world_size()
halves = [list(range(size // 2)), list(range(size // 2, size))]
own_half = halves[rank >= size // 2]


def use(group, be_late=None):
    if be_late and rank == size - 1:
        be_late()
    total = on_gpu()
    dist.all_reduce(total, group=group)
    assert total.item() == size // 2


if variant() == "new_group" and rank in halves[0]:
    use(dist.new_group(halves[0]))  # here: new_group
elif variant() == "split_group" and rank in halves[0]:
    use(dist.split_group(split_ranks=halves[:1]))  # here: split_group
elif variant() == "correct":
    makers = [
        lambda: [dist.new_group(half) for half in halves][halves.index(own_half)],
        lambda: dist.split_group(split_ranks=halves),
    ]
    for make in makers:
        if rank == size - 1:
            late_host()
        use(make(), late_gpu)
elif variant() == "own_half":  # torch's documentation forbids it, but NCCL splits by colour
    if rank == size - 1:
        late_host()
    use(dist.new_group(own_half), late_gpu)
total = on_gpu()
dist.all_reduce(total)
assert total.item() == size
finish()
