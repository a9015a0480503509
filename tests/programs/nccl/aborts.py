"""Gives up on a call that hangs, or whose peer has died, aborts its group, and goes on."""

import os
from datetime import timedelta

import torch.distributed as dist
from support.nccl import finish, late_host, on_gpu, start_nccl, warm_groups
from support.prelude import variant
from torch.distributed.distributed_c10d import _abort_process_group

os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # as torch asks of scripts that abort
rank = start_nccl()
groups = warm_groups(2)
alone = dist.new_group([0])
if variant() == "death" and rank == 1:
    os._exit(0)

work = dist.all_reduce(on_gpu(), group=groups[rank], async_op=True)
try:
    work.wait(timedelta(seconds=2))
except RuntimeError:
    for group in groups:
        _abort_process_group(group)
else:
    raise AssertionError("a call ended without its peer")

if rank == 0:
    late_host()
survivors, total = alone if variant() == "death" else dist.new_group(), on_gpu()
dist.all_reduce(total, group=survivors)
assert total.item() == survivors.size()
finish()
