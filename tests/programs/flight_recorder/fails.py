"""The ranks make three correct calls. The variant says what goes wrong after that."""

import ctypes
import os
import signal

import torch
import torch.distributed as dist
from support.prelude import result, start, variant, wait_for_file

backend = os.environ.get("TEST_BACKEND", "gloo")
if backend == "nccl":
    __import__("torch._inductor")  # a dump has stacks only after that
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
rank = start(backend)
device = "cuda" if backend == "nccl" else "cpu"
value = torch.ones(2, device=device)
second = dist.new_group(backend="gloo")
dist.all_reduce(torch.ones(1), group=second)
for _ in range(2):
    dist.all_reduce(value)
value.cpu()

if rank == 1 and variant() == "broken":
    torch._C._distributed_c10d._dump_fr_trace = lambda: b"cos\ngetcwd\n(tR."  # it calls a function
if rank == 1 and variant() == "blocked":
    torch._C._distributed_c10d._dump_fr_trace = lambda: wait_for_file("never")
if rank == 1 and variant() == "raises":
    raise ValueError("a bad batch")
if rank == 1 and variant() == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
if rank == 1 and variant() == "holds-the-gil":
    ctypes.PyDLL(None).sleep(999)

differs = rank == 1 and variant() != "healthy"
value = torch.ones(2, dtype=torch.int32 if differs else torch.float32, device=device)
dist.all_reduce(value)
if variant() != "healthy":
    wait_for_file("go on")
result(value.cpu())
dist.destroy_process_group()
