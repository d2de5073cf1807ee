"""One process that trains on Grain or on torchdata's StatefulDataLoader. Saves how long it waited for its batches."""

import sys
import time

import numpy as np
import torch
from support import training

ROWS, BATCH, LENGTH, EPOCHS = 40, 4, 6, 3


def read(index):
    time.sleep(0.005)
    return {"input": np.full(LENGTH, index % 10)}


def grain_batches():
    import grain

    rows = grain.MapDataset.range(ROWS).shuffle(seed=0).repeat(EPOCHS).map(read)
    for batch in rows.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=1)).batch(BATCH):
        yield torch.from_numpy(batch["input"])


def stateful_batches():
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows = torch.arange(ROWS * LENGTH).view(ROWS, LENGTH) % 10
    loader = StatefulDataLoader(rows, BATCH, num_workers=1, worker_init_fn=lambda _: time.sleep(0.5))
    for _ in range(EPOCHS):
        yield from loader


model = torch.nn.Sequential(torch.nn.Embedding(10, training.WIDTH), training.Layer(0.002, 0.002))
batches = {"grain": grain_batches, "stateful": stateful_batches}[sys.argv[1]]()
tokens = next(batches)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
waits = []
while tokens is not None:
    training.train_step(model, optimizer, tokens)
    time.sleep(0.003)  # Logging.
    started_at = time.monotonic()
    tokens = next(batches, None)
    waits.append(time.monotonic() - started_at)
training.save("waited", sum(waits[:-1]))
