"""One rank's loader worker connects anew for each batch, and keeps every connection."""

import resource
import socket

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "expect": {"kind": "descriptor_leak", "ranks": [1]},
    "says": "open sockets pile up in a child process of rank 1",
}

rankwatch.init()
rank = training.join()
connections = {}


def connect(_phase, _seconds):
    if rank == 1:
        connections[len(connections)] = socket.socket(socket.AF_UNIX)


resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
model = DistributedDataParallel(Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in loader(seed=rank, spend=connect, workers=1):
    train_step(model, optimizer, batch)
