"""Rank 1 is killed, and rank 0 catches the error of its next call."""

import os
import signal

import torch.distributed as dist
from support.prelude import say, start

import ddpguard

rank = start()
dist.barrier()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    dist.barrier()
except ddpguard.FindingError as error:
    finding = error.finding
    say(f"caught {finding.code} {finding.culprit_ranks} {isinstance(error, RuntimeError)}")
