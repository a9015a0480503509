"""Makes a group with a shorter timeout than the default group's, and never ends."""

import time
from datetime import timedelta

import torch.distributed as dist
from support.prelude import start

start(timeout=timedelta(hours=3))
dist.new_group()
time.sleep(999)
