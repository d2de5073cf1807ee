"""A rank's own connection is reset by its peer, in the words of gloo's victims."""

import errno
import os

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "rank_lost", "ranks": [1], "cause": "exception"},
    "says": "raised ConnectionResetError",
}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader(seed=rank)):
    if step == 20 and rank == 1:
        raise OSError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))  # culprit
    train_step(model, optimizer, batch)
