"""Gradients are averaged by hand through futures, with no loader, and two ranks' optimizers are slow."""

import time

import torch
import torch.distributed as dist
from support import training
from support.training import BATCH, WIDTH, Layer

import rankwatch

CASE = {"ranks": 4, "expect": {"kind": "straggler", "ranks": [2, 3], "phase": "optimizer"}}

rankwatch.init()
rank = training.join()


class Offloading(torch.optim.SGD):
    def step(self):
        super().step()
        if rank >= 2:
            time.sleep(0.015)  # culprit


model = Layer(0.015, 0.030)
optimizer = Offloading(model.parameters(), lr=0.01)
while True:
    optimizer.zero_grad()
    model(torch.randn(BATCH, WIDTH)).square().mean().backward()
    for future in [dist.all_reduce(p.grad, async_op=True).get_future() for p in model.parameters()]:
        future.wait()
    optimizer.step()
