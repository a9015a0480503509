"""A ring exchange whose first send blocks, as NCCL's does while it builds its communicator."""

import time

import torch
import torch.distributed as dist
from support.prelude import result, start


class Lazy(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.inner = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.works = []

    def getBackendName(self):
        return "lazy"

    def _start_coalescing(self, device):
        pass

    def _end_coalescing(self, device):
        for work in self.works:
            work.wait()

    def send(self, tensors, peer, tag):
        time.sleep(2.5)
        self.works.append(self.inner.send(tensors, peer, tag))

    def recv(self, tensors, peer, tag):
        self.works.append(self.inner.recv(tensors, peer, tag))


dist.Backend.register_backend("lazy", Lazy, devices=["cpu"])
rank, arrived = start("lazy"), torch.zeros(1)
group = dist.group.WORLD
group._start_coalescing(arrived.device)
group.send([torch.ones(1)], 1 - rank, 0)
group.recv([arrived], 1 - rank, 0)
group._end_coalescing(arrived.device)
result(arrived)
