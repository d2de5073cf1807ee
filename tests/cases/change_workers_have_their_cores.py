"""Each rank pins its loader workers to a core of its own, which is enough for them."""

import os
import time

import torch
import torch.distributed as dist
from support import training
from support.training import Batches, Layer, train_step
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import rankwatch

CASE = {}

rankwatch.init()
rank = training.join()
cores = sorted(os.sched_getaffinity(0))


def decode(_phase, seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def pin(_worker):
    os.sched_setaffinity(0, [cores[-rank]])


model = DistributedDataParallel(Layer(0.040, 0.080))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = Batches(100, 0.03, decode, seed=rank)
for batch in DataLoader(batches, batch_size=None, num_workers=2, worker_init_fn=pin):
    train_step(model, optimizer, batch)
dist.destroy_process_group()
