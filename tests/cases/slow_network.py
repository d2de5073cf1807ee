"""The reduction of gradients turns slow, and no rank's own work does."""

import threading
import time

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "slowdown", "ranks": [], "phase": "wait", "cause": "network"}}

rankwatch.init()
rank = training.join()


def congested(state, bucket):
    def arrive(future):
        time.sleep(0.04 if state["step"] >= 130 else 0)
        return future.value()

    dist.all_reduce(bucket.buffer().div_(2))
    # The pause is on another thread, as a transfer would be.
    started = torch.futures.Future()
    threading.Timer(0.001, lambda: started.set_result(bucket.buffer())).start()
    return started.then(arrive)


state = {"step": 0}
model = DistributedDataParallel(Layer(0.015, 0.030))
model.register_comm_hook(state, congested)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for state["step"], batch in enumerate(loader(seed=rank)):
    dist.all_reduce(train_step(model, optimizer, batch).detach())
