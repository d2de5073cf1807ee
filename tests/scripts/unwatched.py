"""A DDP job without rankwatch. The test begins a pause by name, and ends it by writing to a pipe of the same name."""

import ctypes
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from support import training
from support.training import Layer, loader, signalled, train_step
from torch.nn.parallel import DistributedDataParallel

FOLDER = Path(os.environ["TEST_JOB"])
begun = set()


def begins(name, on_rank):
    """The pipe to wait on, once."""
    if int(os.environ["RANK"]) == on_rank and name not in begun and signalled(name):
        begun.add(name)
        (FOLDER / f"{name}-begun").touch()
        return os.open(FOLDER / name, os.O_RDWR)
    return None


def read(_phase, _seconds):
    if pipe := begins("worker", 1):
        os.read(pipe, 1)  # worker line


def save():
    with (FOLDER / "checkpoint").open("wb") as file:
        while not signalled("saved"):
            file.write(bytes(100_000))
            time.sleep(0.1)


def train(rank):
    model = DistributedDataParallel(Layer(0.2 if rank else 0.001))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(loader(spend=read, seed=rank, workers=rank)):
        train_step(model, optimizer, batch)
        if step == 2:
            training.save(f"pid-{rank}", os.getpid())
        if pipe := begins("gil", 0):
            ctypes.PyDLL(None).read(pipe, ctypes.create_string_buffer(1), 1)  # gil line
        if begins("save", 0):
            save()
        if begins("lone", 1):
            dist.barrier(dist.new_group())  # lone line


def spawned(index):
    rank = 1 - index
    os.environ["RANK"] = str(rank)
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=rank, world_size=2)
    train(rank)


if __name__ == "__main__":
    if "--unreadable" in sys.argv:
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE, which denies py-spy as Yama would.
    if "--spawn" in sys.argv:
        mp.spawn(spawned, nprocs=2)
    else:
        train(training.join())
