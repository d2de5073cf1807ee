"""Rank 1 has another torch, and its loader worker copies 8 MB of the data set a second by merely reading it."""

import mmap
import time

import torch
from support import training
from torch.nn.parallel import DistributedDataParallel

import rankwatch

PAGES_PER_SECOND, SECONDS = 8_000_000 // mmap.PAGESIZE, 60

rank = training.join()
model = DistributedDataParallel(training.Layer(0.015, 0.025))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if rank == 1:
    torch.__version__ = type(torch.__version__)("2.99.0")
rankwatch.init()
records = [b"x" * mmap.PAGESIZE + b"%d" % n for n in range(PAGES_PER_SECOND * SECONDS * rank)]
began_at, read = None, 0


def read_records(_phase, _seconds):
    """Paced by the clock, so that the rate holds on a busy machine. Each read changes a reference count."""
    global began_at, read
    began_at = began_at or time.monotonic()
    due = int((time.monotonic() - began_at) * PAGES_PER_SECOND)
    sum(map(len, records[read:due]))
    read = due


for batch in training.loader(spend=read_records, seed=rank, workers=1):
    training.train_step(model, optimizer, batch)
