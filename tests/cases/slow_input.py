"""One worker for each rank can't keep up, from the start."""

import time

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "input_bound", "ranks": [], "phase": "data"}}

rankwatch.init()
rank = training.join()


def decode(_phase, seconds):
    time.sleep(seconds)  # culprit


model = DistributedDataParallel(Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.distributed.barrier()  # A worker with a long head start looks just like a faster one.
for batch in loader(seconds=0.150, spend=decode, seed=rank, workers=1):
    train_step(model, optimizer, batch)
