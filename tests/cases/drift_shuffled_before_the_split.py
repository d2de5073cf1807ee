"""With no DataLoader, each rank shuffles the data with a seed of its own before it takes its share.

The twin shuffles with one seed, and goes through its small dataset many times.
"""

import os
from itertools import count, islice

import torch
import torch.distributed as dist
from support import training
from support.training import BATCH, WIDTH, Layer, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "duplicate_data", "cause": "overlap", "ranks": [0, 1]},
    "says": "shards of ranks 0-1 overlap",
}
TWIN = "TWIN" in os.environ

rankwatch.init()
rank = training.join()
data = torch.randn(320 if TWIN else 2400, WIDTH)


def batches():
    for epoch in count():
        seed = epoch if TWIN else epoch * 100 + rank
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))
        for indices in order[rank::2].split(BATCH):
            yield data[indices]


model = DistributedDataParallel(Layer(0.004, 0.008))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in islice(batches(), 270):
    train_step(model, optimizer, batch)
dist.destroy_process_group()
