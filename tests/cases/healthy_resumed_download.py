"""A rank's download keeps breaking off, and each retry gets further."""

import time
from pathlib import Path

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "steps": 40, "samples": 640, "hang_after": 8, "says": "STALL"}


def get_piece(file):
    file.write(bytes(200_000))
    time.sleep(0.25)
    if file.tell() < 48 * 200_000:
        raise ConnectionResetError


def download():
    with Path("shard").open("wb") as file:
        while True:
            try:
                return get_piece(file)
            except OSError:
                continue


rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader(40, seed=rank)):
    train_step(model, optimizer, batch)
    if step == 20 and rank == 1:
        download()
