"""Only rank 0 saves through Lightning Fabric."""

import lightning
import torch
from torch import nn

import ddpguard

ddpguard.install()
fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
model = fabric.setup(nn.Linear(4, 1))
for i in range(5):
    fabric.backward(model(torch.ones(4)).sum())
    if fabric.is_global_zero and i == 2:
        fabric.save("saved", {"model": model})  # here
