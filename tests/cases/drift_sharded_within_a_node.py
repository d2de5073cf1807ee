"""FSDP2 gets only the inner dimension of the mesh, so each pair of ranks trains a model of its own.

The twin passes the whole mesh.
"""

import os

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader, train_step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rankwatch

CASE = {
    "ranks": 4,
    "expect": {"kind": "weight_divergence", "cause": "small_group", "ranks": []},
    "says": "only some of the ranks",
}
TWIN = "TWIN" in os.environ

rankwatch.init()
rank = training.join()
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("nodes", "gpus"))
model = fully_shard(Layer(0.004, 0.008), mesh=mesh if TWIN else mesh["gpus"])
optimizer = torch.optim.AdamW(model.parameters())
for batch in loader(200, seed=rank):
    train_step(model, optimizer, batch)
dist.destroy_process_group()
