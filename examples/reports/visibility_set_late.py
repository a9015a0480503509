"""The script picks GPU 1 too late. Needs two GPUs.

torch 2.3 fails with `device >= 0 && device < num_gpus`; newer torch silently uses GPU 0.

ddpguard run -- python visibility_set_late.py
"""

import os

import torch

torch.cuda.device_count()  # on torch 2.3, importing torchvision does this
if torch.__version__ >= "2.4":
    torch.cuda.is_available()
os.environ["CUDA_VISIBLE_DEVICES"] = "1"  # here: move it above the import
print(torch.cuda.get_device_name(0))
