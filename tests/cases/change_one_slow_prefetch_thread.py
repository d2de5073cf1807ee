"""Rank 1's prefetch thread is slow, and rank 0's mostly waits for room in its queue."""

import queue
import random
import threading
import time

import torch
from support import training
from support.training import Batches, Layer, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"expect": {"kind": "straggler", "ranks": [1], "phase": "data"}}

rankwatch.init()
rank = training.join()
ready = queue.Queue(32)


def prefetch():
    jitter = random.Random(rank)
    for batch in Batches(seed=rank):
        time.sleep(jitter.uniform(0.04, 0.08) / (1 if rank else 6))  # culprit
        ready.put(batch)


model = DistributedDataParallel(Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
threading.Thread(target=prefetch, daemon=True).start()
while True:
    batch = ready.get()
    train_step(model, optimizer, batch)
