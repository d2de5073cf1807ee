"""Trains on a real GPU with the ailment that its argument names."""

import sys
import time
from contextlib import suppress

import torch
from support import training

import rankwatch

FULL_AFTER_SECONDS = 60

mode = sys.argv[1]
rankwatch.init()
rank = training.join()
if mode == "stray":
    torch.zeros(1, device="cuda:0")
torch.cuda.set_device(rank)
model = training.Layer(0.01, 0.02).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
rate = torch.cuda.mem_get_info()[0] / FULL_AFTER_SECONDS
if mode == "leak":
    training.save("rate", rate)
kept, began_at = [], time.monotonic()
for step, batch in enumerate(training.loader(seed=rank)):
    training.train_step(model, optimizer, batch.cuda())
    if mode == "leak":
        due = int(rate * (time.monotonic() - began_at)) - sum(map(len, kept))
        free, total = torch.cuda.mem_get_info()
        if due > 2**26 and free - due > 0.01 * total:
            kept.append(torch.empty(due, dtype=torch.uint8, device="cuda"))
    if mode == "assert" and step == 100:
        with suppress(RuntimeError):
            torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")].item()
        training.hold("end")
