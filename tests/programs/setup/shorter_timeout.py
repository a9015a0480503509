"""Gives its long timeout to one new group, and forgets it for another."""

from datetime import timedelta

import torch.distributed as dist
from support.prelude import start

start(timeout=timedelta(hours=3))
dist.new_group(timeout=timedelta(hours=3))
dist.new_group()  # here
dist.barrier()
