"""A discriminator with an optimizer of its own joins in after a warm-up, on the same batches."""

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"info": "optimizers"}

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.010, 0.020))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
critic = DistributedDataParallel(Layer(0.008, 0.016))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3)
for step, batch in enumerate(loader(300, seed=rank)):
    train_step(model, optimizer, batch)
    if step >= 150:
        train_step(critic, critic_optimizer, batch)
dist.destroy_process_group()
