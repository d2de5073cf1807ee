"""The job that chaos.py disturbs. Given a number of steps, it replays that many at full speed."""

import sys

import torch
from support import training
from torch.nn.parallel import DistributedDataParallel

import rankwatch

FAULTS, FAULT_STEPS = 3, 150

rankwatch.init()
rank = training.join()
replayed = int(sys.argv[1]) if sys.argv[1:] else None
model = DistributedDataParallel(training.Layer(*(0.0, 0.0) if replayed else (0.02, 0.02)))
idle = torch.nn.Parameter(torch.zeros(1))  # It has no gradient, so a fault in its rate leaves the weights alone.
optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": [idle]}], lr=0.01)
planted, planted_at = 0, -2 * FAULT_STEPS
for step, batch in enumerate(training.loader(seed=rank), 1):
    if step >= planted_at + 2 * FAULT_STEPS and training.all_see(f"drift-{planted}"):
        planted, planted_at = planted + 1, step
        if planted == FAULTS and rank == 0:
            training.save("all-planted", step + FAULT_STEPS)
    optimizer.param_groups[1]["lr"] = 0.005 if rank == 1 and step < planted_at + FAULT_STEPS else 0.01
    training.train_step(model, optimizer, batch)
    if step == replayed or training.all_see("end"):
        break
if rank == 0:
    training.save("result", {"steps": step, "weights": training.fingerprint(model)})
