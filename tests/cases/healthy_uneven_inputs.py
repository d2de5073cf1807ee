"""Ranks run out of data at different steps under `join`, with a hook that compresses gradients."""

import torch
import torch.distributed as dist
from support import training
from support.training import WIDTH, Layer, loader, train_step
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 3, "steps": 240, "samples": (160 + 200 + 240) * 8}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(nn.Sequential(Layer(0.015, 0.030), nn.BatchNorm1d(WIDTH)))
model.register_comm_hook(None, fp16_compress_hook)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
for _ in range(4):
    with model.join():
        for batch in loader(40 + 10 * rank, seed=rank):
            train_step(model, optimizer, batch)
    schedule.step()
dist.destroy_process_group()
