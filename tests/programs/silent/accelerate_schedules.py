"""Steps its scheduler on Accelerate's main process only."""

import torch
from accelerate import Accelerator
from torch import nn

accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=2), nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
model, optimizer, loader = accelerator.prepare(
    net, optimizer, torch.utils.data.DataLoader(torch.randn(96, 4), 4)
)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).pow(2).mean())  # here
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.is_main_process:
        schedule.step()
accelerator.end_training()
