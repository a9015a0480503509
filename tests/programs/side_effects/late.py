"""Rank 1 is late for long enough to be warned of."""

import time

import torch.distributed as dist
from support.prelude import signal_file, start

rank = start()
time.sleep(3 * rank)
dist.barrier()
signal_file(f"finished-{rank}")
