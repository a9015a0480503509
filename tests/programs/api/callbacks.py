"""Registers a callback that fails and one that is slow, and then mismatches."""

import time

import torch
import torch.distributed as dist
from support.prelude import say, start

import ddpguard

rank = start()
ddpguard.on_finding(lambda finding: 1 / 0)


@ddpguard.on_finding
def save(finding):
    time.sleep(1.5)
    say(f"saved {rank} after {finding.code}")


dist.barrier() if rank else dist.broadcast(torch.ones(1), 1)
