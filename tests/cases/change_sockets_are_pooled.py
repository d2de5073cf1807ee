"""One rank's loader worker opens connections until its pool has 250 of them."""

import resource
import socket

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {}

rankwatch.init()
rank = training.join()
connections = {}


def connect(_phase, _seconds):
    if rank == 1 and len(connections) < 250:
        connections[len(connections)] = socket.socket(socket.AF_UNIX)


resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
model = DistributedDataParallel(Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in loader(450, seed=rank, spend=connect, workers=1):
    train_step(model, optimizer, batch)
dist.destroy_process_group()
