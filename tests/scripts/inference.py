"""Ranks that score their own share of the batches, and never wait for each other. The argument names a fault."""

import sys

import torch
from support import training

import rankwatch

rankwatch.init()
fault, rank = sys.argv[1], training.join()
model = training.Layer(0.040)
with torch.inference_mode():
    for number, batch in enumerate(training.loader(150, 0.040 * (rank == 1 and fault == "slow"), seed=rank)):
        model(batch)
        if (fault, rank, number) == ("stuck", 1, 20):
            training.hold("go")
        if (fault, number) == ("trains", 40 + 10 * rank):
            break
if fault == "trains":
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in training.loader(30, seed=rank):
        training.train_step(model, optimizer, batch)
torch.distributed.destroy_process_group()
