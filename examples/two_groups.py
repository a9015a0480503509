"""Sums a number within each pair of GPUs, and then over all of them. Needs four GPUs.

A job with tensor parallelism uses its groups in this way. With --bug, rank 3 once takes them in
the opposite order, so ranks 2 and 3 wait for each other and NCCL hangs without an error.

ddpguard run -- torchrun --standalone --nproc_per_node=4 examples/two_groups.py [--bug]
"""

import argparse
import os

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--bug", action="store_true", help="swap the order of the groups on rank 3")
has_bug = parser.parse_args().bug

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
rank = dist.get_rank()
pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
pair = pairs[rank // 2]

for step in range(5):
    activation = torch.tensor([1.0], device=device)
    loss = torch.tensor([1 / (step + 1)], device=device)
    if has_bug and rank == 3 and step == 3:
        dist.all_reduce(loss)
        dist.all_reduce(activation, group=pair)
    else:
        dist.all_reduce(activation, group=pair)
        dist.all_reduce(loss)
    total = loss.item()  # the calls above are only queued; the host waits here
    if rank == 0:
        print(f"step {step}: total loss {total:.2f} on {torch.cuda.get_device_name()}", flush=True)
dist.destroy_process_group()
