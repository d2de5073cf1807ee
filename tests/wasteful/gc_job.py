"""The script collects garbage every few steps, with a large data set in memory."""

import gc

import torch
from support import training
from support.wasteful import CURED, timed

import rankwatch

rankwatch.init()
records = [[index] for index in range(300_000)]
model = training.Layer(0.010, 0.020)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in timed(enumerate(training.loader(100), 1)):
    training.train_step(model, optimizer, batch)
    if step % (500 if CURED else 5) == 0:
        gc.collect()  # culprit
