"""One rank's schedule is two steps behind, so the rates part for two steps at each drop and then meet again.

The twin is behind on both ranks.
"""

import os

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "lr_mismatch", "state": "open"}, "says": "LR_MISMATCH"}
TWIN = "TWIN" in os.environ

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.004, 0.008))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=30, gamma=0.9)
for step, batch in enumerate(loader(260, seed=rank)):
    train_step(model, optimizer, batch)
    if step >= 2 or not (TWIN or rank):
        schedule.step()
dist.destroy_process_group()
