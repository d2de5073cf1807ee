"""Ranks average their weights every tenth step through futures, and step by hand."""

import torch
import torch.distributed as dist
from support import training
from support.training import WIDTH, Layer

import rankwatch

CASE = {"ranks": 3, "steps": 260, "samples": 260 * 3 * 5}

rankwatch.init()
rank = training.join()
model = Layer(0.015, 0.030)
for step in range(260):
    model.zero_grad()
    model(torch.randn(5, WIDTH)).square().mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.01 * parameter.grad
        if step % 10 == 9:
            torch.futures.wait_all([dist.all_reduce(p.div_(3), async_op=True).get_future() for p in model.parameters()])
    rankwatch.step(samples=5)
dist.destroy_process_group()
