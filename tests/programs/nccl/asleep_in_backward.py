"""Rank 1 sleeps in a hook, on autograd's device thread."""

import time

import torch.distributed as dist
from support.nccl import on_gpu, start_untimed

rank = start_untimed()


def log_gradient(gradient):
    if rank == 1:
        time.sleep(999)  # here


weight = on_gpu(count=4).requires_grad_()
weight.sum().backward()  # a real GPU loads its kernels
weight.register_hook(log_gradient)
weight.sum().backward()
dist.all_reduce(weight.grad)
weight.grad.tolist()
