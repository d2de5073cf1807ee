"""Trains with shuffling and dropout, pauses halfway until the test says `go`, and saves its weights' fingerprint."""

import torch
import torch.distributed as dist
from support import training
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import rankwatch

rank = training.join()
torch.manual_seed(rank)
rankwatch.init()
model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step, batch in enumerate(DataLoader(torch.randn(800, 16), 8, shuffle=True, num_workers=1), 1):
    training.train_step(model, optimizer, batch)
    if step == 50:
        training.hold("go")
training.save(f"rank-{rank}", training.fingerprint(model))
dist.destroy_process_group()
