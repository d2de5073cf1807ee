"""The collective's timeout ends the job before a hang is reported, and torchrun names a victim."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 3,
    "expect": {"kind": "hang", "ranks": [1], "cause": "blocked"},
    "says": "and then a collective timed out",
}

rankwatch.init()
rank = training.join()
dist.barrier()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=6))
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader(seed=rank)):
    if step == 20 and rank == 1:
        time.sleep(3600)  # culprit
    train_step(model, optimizer, batch)
