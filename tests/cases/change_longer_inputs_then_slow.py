"""The loop crops the loader's batches until step 120. Later, logging slows down on every rank."""

import time

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"expect": {"kind": "slowdown", "ranks": [], "phase": "other"}, "info": "input_size"}

rankwatch.init()
rank = training.join()
layer = Layer()
model = DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader(seed=rank)):
    length = 4 if step < 120 else 8
    layer.forward_seconds, layer.backward_seconds = 0.0025 * length, 0.005 * length
    train_step(model, optimizer, batch[:length])
    if step >= 240:
        time.sleep(0.025)  # culprit
