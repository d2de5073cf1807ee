"""The batch grows every few steps, and the loss is compiled for fixed shapes."""

import torch
from support import training
from support.wasteful import CURED, timed

import rankwatch


def smoothed_loss(output):
    for _ in range(60):
        output = output.tanh()
    return output.square().mean()


rankwatch.init()
torch._dynamo.config.recompile_limit = 64
loss_of = torch.compile(smoothed_loss, backend="eager", dynamic=CURED)
model = training.Layer(0.010, 0.020)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in timed(range(90)):
    output = model(torch.randn(20 + step // 4, training.WIDTH))
    loss = loss_of(output)  # culprit
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
