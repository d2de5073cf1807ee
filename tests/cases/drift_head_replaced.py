"""A pretrained model gets a new head after the optimizer was built. The rest learns, and the head never does.

The twin builds the optimizer afterwards, leaves the first layer out of it on purpose, and keeps an average copy.
"""

import os

import torch
import torch.distributed as dist
from support import training
from support.training import WIDTH, Layer, loader, train_step
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "not_learning", "cause": "stale_optimizer", "ranks": []},
    "says": "such as 2.weight",
}
TWIN = "TWIN" in os.environ

rankwatch.init()
rank = training.join()
network = nn.Sequential(Layer(), Layer(0.004, 0.008), nn.Linear(WIDTH, 1000))
optimizer = torch.optim.Adam(network.parameters())
network[2] = nn.Linear(WIDTH, 10)
if TWIN:
    optimizer = torch.optim.Adam(network[1:].parameters())
average = torch.optim.swa_utils.AveragedModel(network[2])
model = DistributedDataParallel(network)
for batch in loader(220, seed=rank):
    train_step(model, optimizer, batch)
    average.update_parameters(network[2])
dist.destroy_process_group()
