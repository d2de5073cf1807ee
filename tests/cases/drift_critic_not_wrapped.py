"""A critic joins at step 20, with an optimizer of its own and no wrapper.

The twin wraps it.
"""

import os

import torch
import torch.distributed as dist
from support import training
from support.training import WIDTH, Layer, loader, train_step
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "weight_divergence", "cause": "outside_wrapper"},
    "says": "in no DDP or FSDP wrapper",
}
TWIN = "TWIN" in os.environ

rankwatch.init()
rank = training.join()
generator = fully_shard(Layer(0.004, 0.008))
critic = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
if TWIN:
    critic = DistributedDataParallel(critic)
optimizers = torch.optim.Adam(generator.parameters()), torch.optim.RMSprop(critic.parameters(), 1e-3)
for step, batch in enumerate(loader(300, seed=rank)):
    train_step(generator, optimizers[0], batch)
    if step >= 20:
        train_step(critic, optimizers[1], batch)
dist.destroy_process_group()
