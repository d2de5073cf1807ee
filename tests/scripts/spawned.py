"""`mp.spawn`, with `init()` at the top, where the parent runs it too."""

import os
import sys

import torch
import torch.distributed as dist
from support import training
from torch.nn.parallel import DistributedDataParallel

import rankwatch

rankwatch.init()


def train(rank, rendezvous):
    if "--trial" in sys.argv:
        trial = training.Layer()
        training.train_step(trial, torch.optim.SGD(trial.parameters(), lr=0.01), torch.ones(training.WIDTH))
        del trial
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    model = DistributedDataParallel(training.Layer())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in training.loader(30):
        training.train_step(model, optimizer, batch)
    # If DDP holds the last reference to a gloo group, torch joins its threads under the GIL, and can deadlock.
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(
        train, [f"file://{os.environ['TEST_JOB']}/store"], 2, start_method=sys.argv[1]
    )
