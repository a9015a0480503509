"""A backend with NCCL's manners, on the CPU.

Calls return at once, and so does `wait`. One background thread, the stream, completes the calls
of all groups in order. The host blocks only later, in `synchronize`.
"""

import queue
import threading

import torch
import torch.distributed as dist

_stream = queue.Queue()
link = threading.Event()  # clear it to stall the transport
link.set()


def _drain():
    while True:
        task, done = _stream.get()
        link.wait()
        task().wait()
        done.set()
        _stream.task_done()


def synchronize():
    _stream.join()


class QueuedWork(dist.Work):
    def __init__(self, task):
        super().__init__()
        self._done = threading.Event()
        _stream.put((task, self._done))

    def wait(self, timeout=None):
        return True

    def is_completed(self):
        return self._done.is_set()


class QueuedGroup(dist.ProcessGroup):
    worker = None

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        if QueuedGroup.worker is None:
            QueuedGroup.worker = threading.Thread(target=_drain, daemon=True)
            QueuedGroup.worker.start()

    def getBackendName(self):
        return "queued"

    def allreduce(self, tensors, opts):
        return QueuedWork(lambda: self._gloo.allreduce(tensors, opts))

    def broadcast(self, tensors, opts):
        return QueuedWork(lambda: self._gloo.broadcast(tensors, opts))

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1)], dist.AllreduceOptions())
        synchronize()
        return work


dist.Backend.register_backend("queued", QueuedGroup, devices=["cpu"])
