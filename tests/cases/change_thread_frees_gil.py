"""A thread on one rank hashes a checkpoint. It is busy for half of the time, without the GIL."""

import hashlib
import threading
import time

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {}

rankwatch.init()
rank = training.join()


def digest():
    while True:
        started = time.monotonic()
        hashlib.pbkdf2_hmac("sha256", b"weights", b"salt", 100_000)
        time.sleep(time.monotonic() - started)


model = DistributedDataParallel(Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader(280, seed=rank)):
    if step == 20 and rank == 1:
        threading.Thread(target=digest, daemon=True).start()
    train_step(model, optimizer, batch)
dist.destroy_process_group()
