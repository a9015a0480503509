"""The data set raises in a loader's worker on rank 1."""

import torch
import torch.distributed as dist
from support.prelude import start


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if rank == 1 and index == 4:
            raise OSError("bad file 4")  # here
        return index


rank = start()
for batch in torch.utils.data.DataLoader(Samples(), num_workers=1):
    dist.all_reduce(batch)
