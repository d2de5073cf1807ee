"""A script whose SIGTERM handler only sets a flag. It then leaves its loop and returns."""

import signal
import time

import torch

import rankwatch

received = []
signal.signal(signal.SIGTERM, lambda number, _frame: received.append(number))
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
rankwatch.init()
while not received:
    model(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    with rankwatch.section("pause"):  # Unnamed, most of a step would be `other`, which is a finding.
        time.sleep(0.02)
