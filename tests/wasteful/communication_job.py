"""DDP on simulated GPUs with a slow network. The cure reduces gradients once in eight batches."""

import os
from contextlib import nullcontext
from pathlib import Path

import torch
from support import training
from support.sim_device import Device, Fabric
from support.wasteful import CURED, timed
from torch.nn.parallel import DistributedDataParallel

import rankwatch

RANKS = 2


def reduce_slowly(device, bucket):
    reduced = device.collective(0.020)
    torch.autograd.Variable._execution_engine.queue_callback(lambda: device.stream.wait_event(reduced))
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


rank = training.join()
device = Device(meet=Fabric(Path(os.environ["TEST_JOB"], "fabric"), rank, RANKS)).install()
rankwatch.init(ignore="duplicate_data")  # No gradient is really reduced, so equal batches keep the weights equal.
model = DistributedDataParallel(training.Layer(0.010, 0.020, device.spend))
model.register_comm_hook(device, reduce_slowly)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for index, batch in timed(enumerate(training.loader(104), 1), warm_up=8):
    is_last = index % (8 if CURED else 1) == 0
    with nullcontext() if is_last else model.no_sync():
        model(batch).square().mean().backward()  # culprit
    if is_last:
        optimizer.step()
        optimizer.zero_grad()
    if index % 8 == 0:
        device.item()
assert not device.misuses
