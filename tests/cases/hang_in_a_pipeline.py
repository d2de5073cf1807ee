"""The middle stage of a hand-made pipeline takes a lock twice. One neighbour sends, and one receives."""

import threading

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader

import rankwatch

CASE = {"ranks": 3, "expect": {"kind": "hang", "ranks": [1], "cause": "blocked"}}

rankwatch.init()
rank = training.join()
stage, lock = Layer(0.002, 0.002), threading.Lock()
optimizer = torch.optim.SGD(stage.parameters(), lr=0.01)
for step, batch in enumerate(loader()):
    if rank > 0:
        dist.recv(batch, rank - 1)
    if step >= 20 and rank == 1:
        lock.acquire()  # culprit
    output = stage(batch.requires_grad_())
    gradient = torch.ones_like(output)
    if rank < 2:
        dist.send(output.detach(), rank + 1)
        dist.recv(gradient, rank + 1)
    output.backward(gradient)
    if rank > 0:
        dist.send(batch.grad, rank - 1)
    optimizer.step()
