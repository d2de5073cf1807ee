"""Two models with rates of their own, in short epochs that each start new loader workers."""

import time

import torch
import torch.distributed as dist
from support import training
from support.training import BATCH, WIDTH, Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "steps": 200, "samples": 200 * 2 * 8}

rankwatch.init()
rank = training.join()
critic, generator = (DistributedDataParallel(Layer(0.012, 0.020)) for _ in range(2))
optimizers = torch.optim.RMSprop(critic.parameters(), 1e-3), torch.optim.Adam(generator.parameters(), 1e-4)
for _ in range(8):
    for step, batch in enumerate(loader(25, 0.002, seed=rank, workers=1)):
        train_step(critic, optimizers[0], batch)
        if step % 2:
            train_step(generator, optimizers[1], torch.randn(BATCH, WIDTH))
    if rank == 0:
        time.sleep(0.2)  # It draws some samples.
dist.destroy_process_group()
