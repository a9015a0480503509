"""A backend in Python whose `Work` has only `wait`, and is complete when that returns."""

import time

import torch
import torch.distributed as dist
from support.prelude import result, start


class Finished(dist.Work):
    def wait(self, timeout=None):
        return True


class Relay(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.inner = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "relay"

    def allreduce(self, tensors, opts=None):
        self.inner.allreduce(tensors).wait()
        return Finished()


dist.Backend.register_backend("relay", Relay, devices=["cpu"])
start("relay")
total = torch.ones(1)
dist.all_reduce(total)
dist.all_reduce(total)
time.sleep(4)
result(total)
