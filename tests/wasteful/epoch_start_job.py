"""A sampler builds its index of the data set again in each epoch."""

import random
import time

import torch
from support import training
from support.wasteful import CURED, timed

import rankwatch


class Balanced(torch.utils.data.Sampler):
    index = None

    def __iter__(self):
        if self.index is None or not CURED:
            time.sleep(0.3)  # culprit
            self.index = list(range(12))
        return iter(random.sample(self.index, len(self.index)))


rankwatch.init()
model = training.Layer(0.010, 0.020)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(training.Batches(12), batch_size=None, sampler=Balanced())
for batch in timed(batch for _ in range(9) for batch in loader):
    training.train_step(model, optimizer, batch)
