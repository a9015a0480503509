"""mmengine on two CPU ranks. The guard comes from the config alone.

torchrun --standalone --nproc_per_node=2 examples/mmengine_example.py [--bug key|reduce]
"""

import argparse

import torch
import torch.distributed as dist
from mmengine import Config
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.runner import Runner
from torch.utils.data import DataLoader, DistributedSampler

CONFIG = """
custom_imports = dict(imports=["ddpguard.integrations.mmengine"])
custom_hooks = [dict(type="DDPGuardHook", warn_after="2m")]
"""

parser = argparse.ArgumentParser()
parser.add_argument("--bug", choices=["key", "reduce"])
bug = parser.parse_args().bug


def reduce_mean(tensor):
    """As in mmdet."""
    dist.all_reduce(tensor.div_(dist.get_world_size()))
    return tensor


class Detector(BaseModel):
    def __init__(self):
        super().__init__()
        self.classes, self.boxes, self.steps = torch.nn.Linear(4, 1), torch.nn.Linear(4, 4), 0

    def forward(self, inputs, mode):
        self.steps += 1
        has_targets = not (dist.get_rank() == 1 and self.steps == 3)
        losses = {"loss_cls": self.classes(inputs).pow(2).mean()}
        count = torch.tensor(float(has_targets))
        if has_targets or bug != "reduce":
            count = reduce_mean(count)
        if has_targets or bug != "key":
            losses["loss_bbox"] = self.boxes(inputs).pow(2).mean() * count * has_targets
        return losses


config = Config.fromstring(CONFIG, ".py")
dist.init_process_group("gloo")  # mmengine's own set-up and wrapper need a GPU
torch.manual_seed(0)
model = MMDistributedDataParallel(module=Detector())
data = [{"inputs": x} for x in torch.randn(48, 4)]
Runner(
    model,
    "mmengine-output",
    train_dataloader=DataLoader(data, 4, sampler=DistributedSampler(data)),
    train_cfg={"by_epoch": True, "max_epochs": 2},
    optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
    custom_hooks=config.custom_hooks,
    launcher="pytorch",
    log_level="WARNING",
).train()
print(f"error {model.module.boxes.weight.sum():.6f}\n", end="")
dist.barrier()
dist.destroy_process_group()
