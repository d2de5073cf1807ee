"""Two stages of the same shape and unequal cost, joined by send and recv, with no loader."""

import torch
import torch.distributed as dist
from support import training
from support.training import BATCH, WIDTH, Layer

import rankwatch

CASE = {"ranks": 2, "steps": 140, "samples": 140 * 8}

rankwatch.init()
rank = training.join()
model = Layer(0.014, 0.028) if rank == 0 else Layer(0.016, 0.032)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(140):
    x = torch.randn(BATCH, WIDTH)
    rankwatch.count(samples=BATCH)
    if rank == 0:
        y = model(x)
        dist.send(y.detach(), 1)
        dist.recv(x, 1)
        y.backward(x)
    else:
        dist.recv(x, 0)
        model(x.requires_grad_()).square().mean().backward()
        dist.send(x.grad, 0)
    optimizer.step()
dist.destroy_process_group()
