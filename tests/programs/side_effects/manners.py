"""Things that a script may do, and that must work as they do without the guard."""

import contextlib
import ctypes
import os
import signal
import threading
import time
import warnings
import weakref

import torch
import torch.distributed as dist
from support.prelude import build, result, start, step
from torch import nn

# A handler of native code's, as a JVM has. Python does not know of it.
libc = ctypes.CDLL(None)
libc.signal.restype, libc.signal.argtypes = ctypes.c_void_p, [ctypes.c_int, ctypes.c_void_p]
handler = ctypes.cast(libc.getpid, ctypes.c_void_p).value
for number in (signal.SIGSEGV, signal.SIGTERM):
    libc.signal(number, handler)
assert threading.enumerate() == [threading.current_thread()]

rank = start()
for number in (signal.SIGSEGV, signal.SIGTERM):
    assert libc.signal(number, signal.SIG_DFL) == handler

with contextlib.suppress(ChildProcessError):
    raise AssertionError(f"the guard has left the child {os.wait()}")


@torch.jit.script
def accumulate(weight: torch.Tensor) -> None:
    torch.autograd.backward((weight * 2).sum())


weight = torch.ones(2, requires_grad=True)
accumulate(weight)


class Outdated(nn.Linear):
    def _load_from_state_dict(self, *args, **kwargs):
        for level in range(1, 5):
            warnings.warn("outdated", stacklevel=level)


with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    Outdated(1, 1).load_state_dict({}, strict=False)
assert os.path.basename(caught[-1].filename) == "train.py", caught[-1].filename

model, optimizer = build()
step(model, optimizer)
dist.barrier()
assert not any(map(weakref.getweakrefs, model.parameters()))  # or `swap_tensors` refuses them
time.sleep(1)  # the guard's thread looks at the others
assert threading.enumerate() == [threading.current_thread()]
result(weight.grad, *model.parameters())
