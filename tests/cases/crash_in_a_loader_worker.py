"""A loader worker meets a missing file, and torch raises that again in the rank."""

import itertools
from pathlib import Path

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "rank_lost", "ranks": [0], "cause": "exception"},
    "says": "FileNotFoundError: [Errno 2] No such file or directory: 'shard-00020.tar'",
}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
served = itertools.count()


def read(_phase, _seconds):
    if next(served) == 20 and rank == 0:
        Path("shard-00020.tar").read_bytes()  # culprit


for batch in loader(spend=read, seed=rank, workers=1):
    train_step(model, optimizer, batch)
