"""`invalid device ordinal`: start one rank more than there are GPUs.

ddpguard run -- torchrun --nproc_per_node=2 too_few_gpus.py
"""

import os

import torch
import torch.distributed as dist

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank % torch.cuda.device_count())  # hides the shortage
dist.init_process_group("nccl")
model = torch.nn.Linear(8, 8).to(local_rank)  # here
dist.barrier()
