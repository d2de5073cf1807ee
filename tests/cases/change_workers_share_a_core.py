"""Every rank pins its loader workers to the same core."""

import os
import time

import torch
from support import training
from support.training import Batches, Layer, train_step
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import rankwatch

CASE = {
    "expect": {"kind": "input_bound", "ranks": [], "cause": "cpu_starved"},
    "says": "loader workers of ranks 0-1 share 1 core",
}

rankwatch.init()
rank = training.join()
cores = sorted(os.sched_getaffinity(0))


def decode(_phase, seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def pin(_worker):
    os.sched_setaffinity(0, [cores[0]])


model = DistributedDataParallel(Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = Batches(10**6, 0.03, decode, seed=rank)
for batch in DataLoader(batches, batch_size=None, num_workers=2, worker_init_fn=pin):
    train_step(model, optimizer, batch)
