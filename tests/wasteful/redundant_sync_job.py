"""With no DDP, the script averages a large gradient itself, after each of three micro-batches."""

import torch
import torch.distributed as dist
from support import training
from support.wasteful import CURED, timed

import rankwatch

RANKS = 2
REMAINS = "communication"  # Nothing overlaps the one reduction that the cure keeps.

rankwatch.init()
rank = training.join()
model = training.Layer(0.010, 0.020)
flat_gradients = torch.zeros(6 * 2**20)
for parameter, view in zip(model.parameters(), flat_gradients.split(training.WIDTH**2), strict=False):
    parameter.grad = view[: parameter.numel()].view_as(parameter)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for index, batch in timed(enumerate(training.loader(120, seed=rank), 1), warm_up=3):
    model(batch).square().mean().backward()
    if index % 3 == 0 or not CURED:
        dist.all_reduce(flat_gradients)  # culprit
    if index % 3 == 0:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
dist.destroy_process_group()
