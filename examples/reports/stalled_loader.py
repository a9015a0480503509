"""After the first epoch one rank's loader hangs, and torch would blame the rank that waits.

ddpguard run --warn-after 3 --timeout 6 -- torchrun --nproc_per_node=2 stalled_loader.py
"""

import time

import torch
import torch.distributed as dist


class Scans(torch.utils.data.Dataset):
    epoch = 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if self.epoch == 1 and rank == 1:
            time.sleep(3600)  # here: a read that never returns
        return torch.ones(8)


dist.init_process_group("gloo")
rank, scans = dist.get_rank(), Scans()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
for epoch in range(2):
    scans.epoch = epoch
    for batch in torch.utils.data.DataLoader(scans, 4, num_workers=1):
        model(batch).sum().backward()
