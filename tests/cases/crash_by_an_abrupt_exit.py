"""A library ends the process with a status of its own, past every exit handler."""

import ctypes

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "rank_lost", "ranks": [1], "cause": "exit"}, "says": "exited with status 7"}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader(seed=rank)):
    if step == 20 and rank == 1:
        ctypes.CDLL(None)._exit(7)
    train_step(model, optimizer, batch)
