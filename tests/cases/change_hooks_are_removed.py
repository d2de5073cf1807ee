"""Each step registers a forward hook, and only the last 20 are kept."""

import time
from collections import deque

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {}

rankwatch.init()
rank = training.join()


def watch_activations(_module, _inputs, _output):
    time.sleep(0.0001)


model = DistributedDataParallel(Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
handles = deque()
for batch in loader(400, seed=rank):
    handles.append(model.module.register_forward_hook(watch_activations))
    if len(handles) > 20:
        handles.popleft().remove()
    train_step(model, optimizer, batch)
dist.destroy_process_group()
