"""Both ranks receive first, and another thread of each sends later."""

import threading

import torch
import torch.distributed as dist
from support.prelude import result, start

rank = start()
sender = threading.Timer(2, dist.send, (torch.ones(1), 1 - rank))
sender.start()
received = torch.empty(1)
dist.recv(received, 1 - rank)
sender.join()
result(received)
dist.barrier()
