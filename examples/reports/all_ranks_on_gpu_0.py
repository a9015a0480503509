"""torchrun passes no --local_rank, so every rank takes GPU 0. Needs two GPUs.

ddpguard run -- torchrun --nproc_per_node=2 all_ranks_on_gpu_0.py
"""

import argparse

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, default=0)
gpu = parser.parse_args().local_rank

dist.init_process_group("nccl")
model = torch.nn.Linear(8, 8).cuda(gpu)  # here: take the LOCAL_RANK variable
torch.nn.parallel.DistributedDataParallel(model, device_ids=[gpu])
