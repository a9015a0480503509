"""Uses only gloo, and reports whether the CUDA driver has been started."""

import ctypes

import torch
import torch.distributed as dist
from support.prelude import result, start

start()
dist.barrier()
not_initialised = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
result(torch.tensor(not_initialised))
