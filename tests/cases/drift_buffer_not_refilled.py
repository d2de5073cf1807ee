"""Batches are copied into one buffer, as for a CUDA graph. After the warm-up, a misplaced line stops refilling it.

The twin refills the buffer, and makes four updates on each batch.
"""

import os

import torch
import torch.distributed as dist
from support import training
from support.training import BATCH, WIDTH, Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "duplicate_data", "cause": "stale_batch", "ranks": [0, 1]},
    "says": "one batch in every step",
}
TWIN = "TWIN" in os.environ

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.004, 0.008))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
buffer = torch.empty(BATCH, WIDTH)
for step, batch in enumerate(loader(60 if TWIN else 220, seed=rank)):
    if TWIN or step < 10:
        buffer.copy_(batch)
    for _ in range(4 if TWIN else 1):
        train_step(model, optimizer, buffer)
dist.destroy_process_group()
