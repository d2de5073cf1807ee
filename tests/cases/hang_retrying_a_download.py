"""A rank tries three mirrors for ever. Its stack moves, and no byte does."""

import socket
import time

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "hang", "ranks": [1], "cause": "blocked"}, "says": "retry loop"}


def ask(mirror):
    time.sleep(0.3)  # Looking up its name.
    time.sleep(0.4)  # Shaking hands.
    return socket.create_connection(mirror).recv(1024)


def download(mirrors):
    while True:
        for mirror in mirrors:
            try:
                return ask(mirror)
            except OSError:
                time.sleep(0.2)
        time.sleep(0.4)


rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
refusing = socket.socket()
refusing.bind(("127.0.0.1", 0))
for step, batch in enumerate(loader(seed=rank)):
    train_step(model, optimizer, batch)
    if step == 20 and rank == 1:
        download([refusing.getsockname()] * 3)
