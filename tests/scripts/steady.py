"""A DDP job with even steps, and faults that the test turns on by name."""

import os
import signal
import time

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, signalled, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

rankwatch.init()
rank = training.join()
is_last = rank == dist.get_world_size() - 1
model = DistributedDataParallel(Layer(0.01, 0.02))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
kept = []


def has(fault):
    return is_last and signalled(fault)


for batch in loader(spend=lambda _phase, _seconds: has("slow") and time.sleep(0.02), seed=rank):
    optimizer.param_groups[0]["lr"] = 0.005 if has("drift") else 0.01
    train_step(model, optimizer, batch * float("nan") if has("nan") else batch)
    if has("leak"):
        kept.append(b"x" * 500_000)
    if has("stop"):
        os.kill(os.getpid(), signal.SIGSTOP)
    if has("crash"):
        raise RuntimeError("planted")
    while has("hang"):
        time.sleep(0.5)
