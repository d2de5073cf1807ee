"""One rank raises, and its clean-up waits for ever, so the exception is never printed."""

import queue

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "hang", "ranks": [1], "cause": "blocked"},
    "says": "raised   RuntimeError: mat1 and mat2",
}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
try:
    for step, batch in enumerate(loader(seed=rank)):
        train_step(model, optimizer, batch[:, :3] if step == 20 and rank == 1 else batch)
finally:
    queue.Queue().get()  # culprit
