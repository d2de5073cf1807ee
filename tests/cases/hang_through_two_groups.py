"""Rank 3 blocks, its tensor peer waits for it, and the other two wait for those in their data groups."""

import socket

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 4, "expect": {"kind": "hang", "ranks": [3], "cause": "blocked"}, "says": "which rank 3 never entered"}

rankwatch.init()
rank = training.join()
pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
model = DistributedDataParallel(Layer(0.005, 0.005), process_group=replicas)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
ours, _theirs = socket.socketpair()
for step, batch in enumerate(loader(seed=rank)):
    if step == 20 and rank == 3:
        ours.recv(1)  # culprit
    dist.all_reduce(batch, group=pair)
    train_step(model, optimizer, batch)
