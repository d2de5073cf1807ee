"""A decay that is meant for each epoch is stepped with every batch, under FSDP2. The rate never quite reaches 0.

The twin warms up from 0, has a group at rate 0, and spends its last steps at 0.
"""

import os

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch import nn
from torch.distributed.fsdp import fully_shard

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "not_learning", "cause": "zero_rate", "ranks": []},
    "says": "almost 0 since step",
}
TWIN = "TWIN" in os.environ

rankwatch.init()
rank = training.join()
model = fully_shard(nn.Sequential(Layer(), Layer(0.004, 0.008)))
groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[1].parameters()}]
optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.9)
if TWIN:
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: max(min((step - 50) / 50, (380 - step) / 280), 0)
    )
else:
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.1)
for batch in loader(420 if TWIN else 640, seed=rank):
    train_step(model, optimizer, batch)
    schedule.step()
dist.destroy_process_group()
