"""At step 20 an adapter is added to the wrapped model and to its optimizer. DDP never averages its gradients.

The twin wraps the model again, and has an expert on each rank that is meant to differ.
"""

import os

import torch
import torch.distributed as dist
from support import training
from support.training import WIDTH, Layer, loader
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "weight_divergence", "cause": "added_after_wrapping"},
    "says": "1.weight differs",
}
TWIN = "TWIN" in os.environ

rankwatch.init()
rank = training.join()
network = nn.Sequential(Layer(0.004, 0.008))
model = DistributedDataParallel(network)
torch.manual_seed(rank)
expert = nn.Linear(WIDTH, WIDTH)
optimizer = torch.optim.AdamW([*network.parameters(), *expert.parameters()])
for step, batch in enumerate(loader(300, seed=rank)):
    if step == 20:
        network.append(nn.Linear(WIDTH, WIDTH))
        optimizer.add_param_group({"params": network[1].parameters()})
        if TWIN:
            del model
            model = DistributedDataParallel(network)
    expert(model(batch)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
