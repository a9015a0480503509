"""Trains a classifier on scikit-learn's handwritten digits, on the CPU.

ddpguard run -- torchrun --standalone --nproc_per_node=3 examples/digits.py [--bug]
"""

import argparse

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--bug", action="store_true", help="average the loss on rank 0 only")
has_bug = parser.parse_args().bug

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
data = TensorDataset(images[:1500], labels[:1500])
sampler = DistributedSampler(data)
net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(5):
    sampler.set_epoch(epoch)
    for batch, targets in DataLoader(data, 25, sampler=sampler):
        loss = nn.functional.cross_entropy(model(batch), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    total = loss.detach()
    if not has_bug:
        dist.all_reduce(total)
    if rank == 0:
        if has_bug:
            dist.all_reduce(total)
        accuracy = (net(images[1500:]).argmax(1) == labels[1500:]).float().mean()
        print(f"epoch {epoch}: loss {total / dist.get_world_size():.3f}, accuracy {accuracy:.1%}")
dist.barrier()
dist.destroy_process_group()
