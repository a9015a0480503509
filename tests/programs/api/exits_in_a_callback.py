"""Mismatches, and ends the process from its `on_finding` callback."""

import os
import time

import torch
import torch.distributed as dist
from support.prelude import say, start

import ddpguard


@ddpguard.on_finding
def leave(finding):
    time.sleep(0.5)  # so that the monitor is waiting for this callback
    say(f"leaving after {finding.code}")
    os._exit(7)


rank = start()
dist.recv(torch.ones(1), 1 - rank)
