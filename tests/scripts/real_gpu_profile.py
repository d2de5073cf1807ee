"""Trains on GPU 0 with a layer that multiplies far more than its neighbour."""

import torch
from torch import nn

import rankwatch

rankwatch.init(profile_every=20)
model = nn.Sequential(nn.Linear(4096, 4096), nn.Linear(4096, 8), nn.Tanh()).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.randn(4096, 4096, device="cuda")
for _ in range(35):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
