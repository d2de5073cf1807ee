"""A thread on one rank scores samples in pure Python. Training must wait for the GIL after each call."""

import threading

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"expect": {"kind": "straggler", "ranks": [1], "cause": "gil"}, "says": "the thread scorer holds the GIL"}

rankwatch.init()
rank = training.join()


def score():
    while True:
        sum(number % 7 for number in range(100_000))  # culprit


model = DistributedDataParallel(Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader(seed=rank)):
    if step == 20 and rank == 1:
        threading.Thread(target=score, name="scorer", daemon=True).start()
    train_step(model, optimizer, batch)
