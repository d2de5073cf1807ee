"""Both ranks' prefetch threads are equally slow. Rank 0's has a head start, so only rank 1 waits for data."""

import queue
import random
import threading
import time

import torch
import torch.distributed as dist
from support import training
from support.training import Batches, Layer, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"also": "input_bound"}

rankwatch.init()
rank = training.join()
ready = queue.Queue(32)


def prefetch():
    jitter = random.Random(rank)
    time.sleep(rank)
    for batch in Batches(seed=rank):
        time.sleep(jitter.uniform(0.04, 0.08))
        ready.put(batch)


model = DistributedDataParallel(Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
threading.Thread(target=prefetch, daemon=True).start()
for _ in range(240):
    batch = ready.get()
    train_step(model, optimizer, batch)
dist.destroy_process_group()
