"""Says which copy of ddpguard guards it, and then mismatches."""

import sys

import torch
import torch.distributed as dist
from support.prelude import say, start

say(sys.modules["ddpguard"].__file__)
dist.barrier() if start() else dist.broadcast(torch.ones(1), 1)  # here
