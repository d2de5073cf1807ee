"""Native code crashes on one rank."""

import ctypes
import resource

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "rank_lost", "ranks": [1], "cause": "signal"}, "says": "was killed by SIGSEGV"}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for step, batch in enumerate(loader(seed=rank)):
    if step == 20 and rank == 1:
        ctypes.string_at(0)
    train_step(model, optimizer, batch)
