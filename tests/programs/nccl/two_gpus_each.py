"""Each rank has two GPUs with a group for each, and uses them in its own order."""

import torch
import torch.distributed as dist
from support.nccl import finish, late_gpu, late_host, start_nccl

rank, size = start_nccl(), dist.get_world_size()
devices = [torch.device("cuda", rank), torch.device("cuda", rank + size)]
groups = [dist.new_group(), dist.new_group()]
for device, group in zip(devices, groups):
    dist.all_reduce(torch.ones(1).to(device), group=group)

for be_late in late_host, late_gpu:
    totals = [torch.ones(1).to(device) for device in devices]
    first, second = rank, 1 - rank
    dist.all_reduce(totals[first], group=groups[first])
    with torch.cuda.device(devices[second]):
        be_late()
    totals[second].item()  # it does not wait for the other GPU's call
    torch.cuda.synchronize(devices[second])
    dist.all_reduce(totals[second], group=groups[second])
    assert [total.item() for total in totals] == [size, size]
finish()
