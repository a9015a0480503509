"""Gives up on a call that hangs, or whose peer has died, aborts its group, and goes on."""

import os
import signal
from datetime import timedelta

import torch.distributed as dist
from support.nccl import finish, late_host, on_gpu, start_nccl, warm_groups
from support.prelude import variant
from torch.distributed.distributed_c10d import _abort_process_group

# Then there is no watchdog, which would race with the script to handle the timeout.
os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
rank = start_nccl()
groups = warm_groups(2)
alone = dist.new_group([0])
if variant() == "death" and rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)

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
