"""Rank 0 awaits a generation server whose engine works, and rank 1 waits for rank 0."""

import asyncio

import torch
import torch.distributed as dist
from support import generation, training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "steps": 60, "samples": 960, "hang_after": 8, "says": "which is busy"}


async def generate():
    reader, writer = await asyncio.open_unix_connection("server")
    writer.write(b"a prompt")
    return await reader.read(100)


rankwatch.init()
rank = training.join()
if rank == 0:
    generation.start("server", "works")
model = DistributedDataParallel(Layer(0.02, 0.02))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader(60, seed=rank)):
    train_step(model, optimizer, batch)
    if step == 40:
        answers = [None]
        if rank == 0:
            answers = [asyncio.run(generate())]
        dist.broadcast_object_list(answers)
