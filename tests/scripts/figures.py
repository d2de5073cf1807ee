"""Has a loss, a gradient norm, a logged value and a Prometheus counter that differ by rank. It stops once told to."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import rankwatch

rankwatch.init()
dist.init_process_group("gloo")
rank = dist.get_rank()
if rank:
    from prometheus_client import Counter

    rollouts = Counter("rollouts", "Rollouts made.", ["kind"])
weight = torch.nn.Parameter(torch.ones(1))
optimizer, scaler, stop = torch.optim.SGD([weight], lr=1e-9), torch.amp.GradScaler("cpu"), torch.zeros(1)
while not stop:
    time.sleep(0.03)
    optimizer.zero_grad()
    for micro_loss in (rank + 1, rank + 3):
        scaler.scale(weight.sum() * micro_loss / 2).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_([weight], 0.1)
    scaler.step(optimizer)
    scaler.update()
    rankwatch.log(reward=torch.tensor(rank / 4))
    if rank:
        rollouts.labels("long").inc()
    stop[0] = Path("stop").exists()
    dist.all_reduce(stop)
assert ("prometheus_client" in sys.modules) == bool(rank)
dist.destroy_process_group()
