"""A job that has every series: tokens and a loader worker too. The test turns the last rank's faults on and off."""

import time

import torch
import torch.distributed as dist
from support import training
from support.training import signalled
from torch.nn.parallel import DistributedDataParallel

import rankwatch

rankwatch.init()
rank = training.join()
is_last = rank == dist.get_world_size() - 1
model = DistributedDataParallel(training.Layer(0.04, 0.06))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


@optimizer.register_step_pre_hook
def clip(*_):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


for batch in training.loader(seed=rank, workers=1):
    rankwatch.count(samples=training.BATCH, tokens=1000)
    if is_last and signalled("slow") and not signalled("well"):
        time.sleep(0.1)
    training.train_step(model, optimizer, batch)
    rankwatch.log(reward=0.5)
    while is_last and signalled("hang") and not signalled("well"):
        time.sleep(0.5)
    if is_last and signalled("crash"):
        raise RuntimeError("planted")
    if training.all_see("end"):
        break
dist.destroy_process_group()
