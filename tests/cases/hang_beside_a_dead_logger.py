"""A logging thread dies, which harms nobody. A rank then waits on a queue that this thread never had."""

import queue
import threading

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "hang", "ranks": [1], "cause": "blocked"}}


def log(lines):
    while True:
        float(lines.get())


rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
lines, replies = queue.Queue(), queue.Queue()
threading.Thread(target=log, args=(lines,), daemon=True).start()
for step, batch in enumerate(loader(seed=rank)):
    train_step(model, optimizer, batch)
    lines.put("no number" if step == 15 else step)
    if step == 20 and rank == 1:
        replies.get()  # culprit
