"""A report is serialised in every step, between forward and backward, where the probe times it as `forward`."""

import json

import torch
from support import training
from support.wasteful import CURED, timed

import rankwatch

HISTORY = [index / 7 for index in range(40_000)]


def report(output):
    return len(json.dumps({"mean": output.mean().item(), "history": HISTORY}))  # culprit


rankwatch.init()
model = training.Layer(0.010, 0.020)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in timed(enumerate(training.loader(170))):
    output = model(batch)
    loss = output.square().mean()
    if step % (50 if CURED else 1) == 0:
        size = report(output)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
