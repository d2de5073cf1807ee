"""Rank 1 is slow, but rank 0 polls for the reduction, so its waiting looks like work."""

import time

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "not_measuring", "ranks": []}}

rankwatch.init()
rank = training.join()
model = Layer(0.015 + 0.020 * rank, 0.030)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in loader(seed=rank):
    model(batch).mean().backward()
    work = dist.all_reduce(model.linear.weight.grad, async_op=True)
    while not work.is_completed():
        time.sleep(0.002)
    optimizer.step()
