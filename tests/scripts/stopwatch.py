"""Trains in the way that its argument names, and times its own steps.

Under DDP, rank 1 has one slow layer, and rank 0 alone evaluates and saves.
"""

import io
import sys
import time

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader
from torch import nn

import rankwatch

mode = sys.argv[1]
ended, paused = [], []


class TimedSGD(torch.optim.SGD):
    def step(self):
        super().step()
        ended.append(time.monotonic())


rankwatch.init()
rank = training.join()
model = nn.Sequential(*(Layer(0.002, 0.002) for _ in range(4)))
passes = 1
if mode == "tp":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {f"{index}.linear": (ColwiseParallel, RowwiseParallel)[index % 2]() for index in range(4)}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
else:
    model[2].forward_seconds += 0.020 * rank
    model = nn.parallel.DistributedDataParallel(model)
    passes = 2
optimizer = TimedSGD(model.parameters(), lr=0.01)
for number, batch in enumerate(loader(seed=rank * (mode == "ddp")), 1):
    time.sleep(0.1 * (number <= 3))  # Warm-up.
    if number % passes:
        with model.no_sync():
            model(batch).sum().backward()
        continue
    model(batch).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if mode == "ddp" and len(ended) % 10 == 0:
        paused.append(len(ended) + 1)
        if rank == 0:
            torch.save(model.state_dict(), io.BytesIO())
            with torch.no_grad():
                list(loader(2, 0.1))
    if len(ended) >= 60 and (mode == "tp" or training.all_see("end")):
        break
training.save(f"rank-{rank}", {"ended": ended, "paused": paused})
dist.destroy_process_group()
