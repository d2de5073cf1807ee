"""A DDP job with 4 MB of gradients, which trains until the test says `end`."""

import time

import torch
import torch.distributed as dist
from support import training
from torch.nn.parallel import DistributedDataParallel

import rankwatch

WIDTH = 1000

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(torch.nn.Linear(WIDTH, WIDTH, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(rank)
while not training.all_see("end"):
    loss = model(torch.randn(2, WIDTH)).square().mean()
    time.sleep(0.15)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
