"""Under ZeRO, accumulation doubles halfway, and so steps rightly take twice as long."""

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "steps": 220, "samples": (140 + 2 * 80) * 2 * 8}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(nn.Sequential(Layer(0.015, 0.030), Layer()))
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
batches = iter(loader(seed=rank))
for step in range(220):
    if step >= 140:
        with model.no_sync():
            model(next(batches)).mean().backward()
    train_step(model, optimizer, next(batches))
dist.destroy_process_group()
