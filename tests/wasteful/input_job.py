"""One loader worker fetches batches from slow storage, and can't keep up."""

import time

import torch
from support import training
from support.wasteful import CURED, timed

import rankwatch


class Remote(training.Batches):
    def __getitem__(self, index):
        time.sleep(0.065)  # culprit
        return super().__getitem__(index)


rankwatch.init()
model = training.Layer(0.010, 0.020)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in timed(torch.utils.data.DataLoader(Remote(90), batch_size=None, num_workers=3 if CURED else 1)):
    training.train_step(model, optimizer, batch)
