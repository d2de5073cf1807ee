"""A pool's task reads ahead, and its future swallows the exception. A second thread passes its batches on."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue, SimpleQueue

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "hang", "ranks": [0], "cause": "blocked"},
    "says": "ended with KeyError: 'label'",
}


class Prefetcher:
    def __init__(self):
        self.raw, self.ready = Queue(4), SimpleQueue()
        ThreadPoolExecutor(1, "reader").submit(self.read)
        threading.Thread(target=self.convert, daemon=True).start()

    def read(self):
        for number, batch in enumerate(loader(200, seed=rank)):
            if number == 30 and rank == 0:
                batch = {}["label"]  # culprit
            self.raw.put(batch)

    def convert(self):
        while True:
            self.ready.put(self.raw.get().float())

    def __next__(self):
        return self.ready.get()


rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = Prefetcher()
while True:
    train_step(model, optimizer, next(batches))
