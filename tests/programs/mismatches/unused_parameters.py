"""From the third step on, one rank or all of them leave a layer out."""

from support.prelude import build, start, step, variant
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.extra = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.main(x) + (0 if skips else self.extra(x))


rank = start()
model, optimizer = build(Net())
for i in range(6):
    skips = i >= 2 and (rank == 1 or variant() == "all_ranks")
    step(model, optimizer)  # here
