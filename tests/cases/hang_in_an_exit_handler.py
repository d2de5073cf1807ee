"""An exit handler that runs after the probe's own never returns."""

import atexit
import os
import threading

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "hang", "ranks": [0], "cause": "blocked", "phase": "exit"},
    "says": "unable to exit",
}


@atexit.register
def flush_logs():
    if os.environ["RANK"] == "0":
        threading.Event().wait()  # culprit


rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in loader(20, seed=rank):
    train_step(model, optimizer, batch)
dist.destroy_process_group()
