"""Accelerate on two CPU ranks.

torchrun --standalone --nproc_per_node=2 examples/accelerate_example.py [--bug gather|save|wait]
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

from ddpguard.integrations.accelerate import install

parser = argparse.ArgumentParser()
parser.add_argument("--bug", choices=["gather", "save", "wait"])
bug = parser.parse_args().bug

install()
project = ProjectConfiguration("checkpoints", automatic_checkpoint_naming=True, total_limit=1)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, project_config=project)
torch.manual_seed(0)
with accelerator.main_process_first():
    data = torch.randn(50, 4)
net = torch.nn.Linear(4, 1)
model, optimizer, loader = accelerator.prepare(
    net, torch.optim.SGD(net.parameters(), lr=0.1), torch.utils.data.DataLoader(data, 4)
)

for epoch in range(2):
    for batch in loader:
        with accelerator.accumulate(model):
            errors = (model(batch)[:, 0] - batch.sum(1)).pow(2)
            accelerator.backward(errors.mean())
            optimizer.step()
            optimizer.zero_grad()
        seen = accelerator.gather_for_metrics(errors.detach())
    worst = errors.detach()[: 1 + accelerator.process_index]
    if bug != "gather":
        worst = accelerator.pad_across_processes(worst)
    worst = accelerator.gather(worst)
    accelerator.print(f"epoch {epoch}: error {seen.mean():.6f}, worst {worst.max():.6f}")
    if bug != "save" or accelerator.is_main_process:
        accelerator.save_state()
    if bug != "wait" or accelerator.is_main_process:
        accelerator.wait_for_everyone()
accelerator.end_training()
