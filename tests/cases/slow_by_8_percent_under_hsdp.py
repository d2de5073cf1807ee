"""One rank of a two-by-two HSDP mesh does 8% more work, in a line that its peers run too."""

import torch
from support import training
from support.training import Layer, loader, train_step
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rankwatch

CASE = {"ranks": 4, "expect": {"kind": "straggler", "ranks": [3], "phase": "backward"}, "any_severity": True}

rankwatch.init()
rank = training.join()
model = nn.Sequential(Layer(0.050, 0.100), Layer(0.050, 0.124 if rank == 3 else 0.100))
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in loader(seed=rank):
    train_step(model, optimizer, batch)
