"""A DDP job with hangs that the test begins by name, and ends by writing to a pipe of the same name."""

import ctypes
import os
import socket
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, signalled, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

if "--unreadable" in sys.argv:
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE, which denies py-spy as Yama would.
rankwatch.init()
rank = training.join("cpu:gloo")  # By device, for which torch 2.6 keeps its numbers elsewhere.
metrics = dist.new_group()
model = DistributedDataParallel(Layer(0.005, 0.005))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
begun = set()


def begins(name, on_rank):
    """The pipe to wait on, once."""
    if rank == on_rank and name not in begun and signalled(name):
        begun.add(name)
        return os.open(Path(os.environ["TEST_JOB"], name), os.O_RDWR)
    return None


def read(_phase, _seconds):
    if pipe := begins("worker", 1):
        os.read(pipe, 1)  # worker line


def compress(pipe):
    os.read(pipe, 1)  # thread line


def upload():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as ours:
        theirs = server.accept()[0]
        while not signalled("uploaded"):
            ours.sendall(bytes(20_000))
            theirs.recv(1 << 20)
            time.sleep(0.02)


for batch in loader(spend=read, seed=rank, workers=int(rank == 1)):
    train_step(model, optimizer, batch)
    if pipe := begins("gil", 0):
        ctypes.PyDLL(None).read(pipe, ctypes.create_string_buffer(1), 1)  # gil line
    if pipe := begins("python", 1):
        os.read(pipe, 1)  # python line
    if pipe := begins("thread", 1):
        (thread := threading.Thread(target=compress, args=(pipe,), name="compressor")).start()
        thread.join()
    if begins("upload", 0):
        upload()
    if begins("lone", 0):
        dist.all_reduce(torch.ones(3), group=metrics)  # lone line
    if training.all_see("end"):
        break
