"""One rank reduces in two groups in the other order."""

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 3,
    "expect": {"kind": "hang", "ranks": [2], "cause": "collective_mismatch"},
    "says": "ranks 0-1 in all_reduce #21",
}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
first, second = dist.new_group(), dist.new_group()
for step, batch in enumerate(loader(seed=rank)):
    loss = train_step(model, optimizer, batch).detach()
    if step == 20 and rank == 2:
        dist.all_reduce(torch.ones(4), group=second)  # culprit
    dist.all_reduce(loss, group=first)
    dist.all_reduce(torch.ones(4), group=second)
