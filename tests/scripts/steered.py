"""A DDP job that trains until the test says `end`, with faults that the test turns on and off by name."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, signalled, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

rankwatch.init()
rank = training.join()
last = dist.get_world_size() - 1
model = DistributedDataParallel(Layer(0.015, 0.025))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def read(_phase, _seconds):
    if rank == last and signalled("slow") and not signalled("well"):
        time.sleep(0.03)  # slow line


for batch in loader(spend=read, seed=rank, workers=int("--worker" in sys.argv)):
    odd_rate = rank == last and signalled("drift") and not signalled("well")
    optimizer.param_groups[0]["lr"] = 0.005 if odd_rate else 0.01
    train_step(model, optimizer, batch)
    if rank == last and signalled("hang"):
        # The whole loop is on one line, so that a stack dump always finds the rank there.
        well = Path(os.environ["TEST_JOB"], "well")
        while not well.exists(): time.sleep(0.5)  # noqa: E701  # fmt: skip  # stuck line
    if rank == last and signalled("crash") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise RuntimeError("planted")
    if training.all_see("end"):
        break
dist.destroy_process_group()
