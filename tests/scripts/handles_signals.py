"""One process that trains on after a scheduler's warnings, and exits cleanly from its handler for any other signal."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

import rankwatch


def handle(number, _frame):
    if number not in (signal.SIGUSR1, signal.SIGUSR2):
        sys.exit(0)


for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, handle)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
Path(os.environ["TEST_JOB"], "ready").touch()
rankwatch.init()
while True:
    model(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    with rankwatch.section("pause"):  # Unnamed, most of a step would be `other`, which is a finding.
        time.sleep(0.02)
