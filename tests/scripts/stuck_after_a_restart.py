"""Rank 1 crashes, and in the next attempt never gets as far as init() until it is told to."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

import rankwatch

again, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
if again and rank == 1:
    Path("mount").read_bytes()  # stuck line
rankwatch.init()
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
    time.sleep(0.05)
if not again and rank == 1:
    raise ValueError("a bad shard")
dist.barrier()
dist.destroy_process_group()
