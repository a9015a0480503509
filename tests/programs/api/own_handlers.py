"""Has signal handlers and an exception hook of its own, and raises at the end."""

import logging
import os
import signal
import sys

import structlog
import torch.distributed as dist
from support.prelude import say, start

signal.signal(signal.SIGTERM, lambda *_: say("own handler"))
sys.excepthook = lambda *_: say("own hook")
start()
os.kill(os.getpid(), signal.SIGTERM)
dist.barrier()
assert not structlog.is_configured() and not logging.getLogger().handlers


def alarm(*_):
    raise TimeoutError


signal.signal(signal.SIGALRM, alarm)
for _ in range(100):  # some of these land inside the guard's hooks
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while True:
            dist.barrier()
    except TimeoutError:
        pass
raise KeyError("last")
