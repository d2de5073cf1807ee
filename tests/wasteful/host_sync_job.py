"""On a simulated GPU, the loss is read back in every step, so the GPU is idle while the host does its bookkeeping."""

import time

import torch
from support import training
from support.sim_device import Device
from support.wasteful import CURED, timed

import rankwatch

for method in vars(Device).values():  # The device stands for torch, so its lines must not pass for the user's.
    if hasattr(method, "__code__"):
        method.__code__ = method.__code__.replace(co_filename="<cuda>")
device = Device().install()
rankwatch.init()
model = training.Layer(0.010, 0.020, device.spend)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in timed(enumerate(training.loader(125), 1)):
    training.train_step(model, optimizer, batch)
    if step % (25 if CURED else 1) == 0:
        device.item()  # culprit
    time.sleep(0.015)
assert not device.misuses
