"""The culprit cuts its peers off in a `finally`, and is ended by torchrun before its exception surfaces."""

import time

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step

import rankwatch

CASE = {"ranks": 3, "expect": {"kind": "rank_lost", "ranks": [2], "cause": "exception"}, "says": "KeyError: 'labels'"}

rankwatch.init()
model = Layer(0.005, 0.005)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
rank = training.join()
try:
    for step, batch in enumerate(loader(seed=rank)):
        if step == 20 and rank == 2:
            batch = {"inputs": batch}["labels"]  # culprit
        dist.all_reduce(train_step(model, optimizer, batch).detach())
finally:
    dist.destroy_process_group()
    time.sleep(30 if rank == 2 else 0)
