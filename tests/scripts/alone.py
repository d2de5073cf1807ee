"""One process with no process group. With `--watch` it calls `init()`, and with `--hold` it waits to be told to end."""

import sys

import torch
from support import training
from torch.utils.data import DataLoader

import rankwatch

if "--watch" in sys.argv:
    rankwatch.init()

if __name__ == "__main__":
    model = training.Layer()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"} if "--spawn-worker" in sys.argv else {}
    for batch in DataLoader(torch.randn(80, training.WIDTH), 4, **workers):
        training.train_step(model, optimizer, batch)
    training.save("arguments", sys.argv[1:])
    if "--hold" in sys.argv:
        training.hold("end")
    sys.exit(3 if "--fail" in sys.argv else 0)
