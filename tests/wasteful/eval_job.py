"""Rank 0 evaluates alone, and often. The cure shares the batches out, and evaluates less often."""

import torch
import torch.distributed as dist
from support import training
from support.wasteful import CURED, timed
from torch.nn.parallel import DistributedDataParallel

import rankwatch

RANKS = 2

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(training.Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
held_out = training.loader(8 if CURED else 16, seed=9)
for step, batch in timed(enumerate(training.loader(105, seed=rank), 1)):
    training.train_step(model, optimizer, batch)
    if step % (70 if CURED else 10) == 0:
        if CURED or rank == 0:
            with torch.no_grad():
                for sample in held_out:  # culprit
                    model.module(sample)
        dist.barrier()
dist.destroy_process_group()
