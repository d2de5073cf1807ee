"""Other processes crowd one rank's only core."""

import os
import subprocess
import sys
import time

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "straggler", "ranks": [1], "cause": "cpu_starved", "where": None}}

rankwatch.init()
rank = training.join()


def compute(_phase, seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


cores = sorted(os.sched_getaffinity(0))
model = DistributedDataParallel(Layer(0.010, 0.020, compute))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
os.sched_setaffinity(0, [cores[-rank]])
rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2 * rank)]
for batch in loader(seed=rank):
    train_step(model, optimizer, batch)
