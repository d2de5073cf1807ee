"""One rank decides alone to stop early, and exits with 0."""

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 3,
    "expect": {"kind": "rank_lost", "ranks": [1], "cause": "exit"},
    "says": "left while its peers were still training",
}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader(seed=rank)):
    if step == 20 and rank == 1:
        break
    train_step(model, optimizer, batch)
