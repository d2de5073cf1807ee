"""The culprit cuts its peers off in a `finally`, and is ended by torchrun before its exception surfaces."""

import time

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 3, "expect": {"kind": "rank_lost", "ranks": [2], "cause": "exception"}, "says": "KeyError: 'labels'"}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
try:
    for step, batch in enumerate(loader(seed=rank)):
        if step == 20 and rank == 2:
            batch = {"inputs": batch}["labels"]  # culprit
        train_step(model, optimizer, batch)
finally:
    del model
    dist.destroy_process_group()
    time.sleep(30 if rank == 2 else 0)
