"""One of two ranks has fewer batches, and goes on to the barrier at the epoch's end."""

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "hang", "ranks": [1], "cause": "collective_mismatch"},
    "says": "its loader ran out after step 20",
}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in loader(20 if rank == 1 else 30, seed=rank):
    train_step(model, optimizer, batch)
dist.barrier()  # culprit
