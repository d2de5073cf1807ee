"""After a while, each step registers one more forward hook, and none is removed."""

import time

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"expect": {"kind": "slowdown", "ranks": [], "phase": "forward"}, "says": "little by little"}

rankwatch.init()
rank = training.join()


def watch_activations(_module, _inputs, _output):
    time.sleep(0.0001)  # culprit


model = DistributedDataParallel(Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader(seed=rank)):
    if step >= 130:
        model.module.register_forward_hook(watch_activations)
    train_step(model, optimizer, batch)
