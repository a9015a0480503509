"""The ranks use two groups in opposite orders in a hook, which runs on autograd's device thread."""

import torch.distributed as dist
from support.nccl import finish, late_gpu, late_host, on_gpu, start_nccl, warm_groups
from support.prelude import variant

rank = start_nccl()
groups = warm_groups(2)


def train(order, be_late=None):
    def reduce_norms(gradient):
        if be_late and rank == 1:
            be_late()
        for group in order:
            norm = on_gpu()
            dist.all_reduce(norm, group=group)  # here
            assert norm.item() == 2

    weight = on_gpu(count=4).requires_grad_()
    weight.register_hook(reduce_norms)
    weight.sum().backward()


train(groups)
if variant() == "correct":
    train(groups, late_host)
    train(groups, late_gpu)
else:
    train([groups[rank], groups[1 - rank]])
finish()
