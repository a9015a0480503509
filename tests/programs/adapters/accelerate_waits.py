"""Only Accelerate's main process waits for everyone. The variant is the launcher."""

import os

import torch
from accelerate import Accelerator, notebook_launcher
from support.prelude import variant

from ddpguard.integrations.accelerate import install


def work():
    accelerator = Accelerator(cpu=True)
    install()
    if accelerator.is_main_process:
        accelerator.wait_for_everyone()  # here
    accelerator.gather(torch.ones(1))


if variant() == "notebook":
    notebook_launcher(work, num_processes=2, use_port=os.environ["MASTER_PORT"])
else:
    work()
