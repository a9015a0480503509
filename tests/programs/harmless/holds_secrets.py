"""Has a secret in a value, a section's name, a source line and an exception's message."""

import torch
import torch.distributed as dist
from support.prelude import start

import ddpguard

URL = "https://me:CanaryInAnAddress0@hub.example/x"


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise OSError(URL)


def main(token):
    start()
    ddpguard.assert_same(config={"api_key": token})
    with ddpguard.section(URL):
        if token == "CanaryInALine0":
            dist.barrier()
            list(torch.utils.data.DataLoader(Data(), num_workers=1))  # here


main(token="CanaryInALine0")
