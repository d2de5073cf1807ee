"""FSDP2 with tensor parallelism on a 2-D mesh. Each pair of ranks shares its batches.

torchrun --standalone --nproc-per-node=4 examples/stacks/fsdp2_tp.py
"""

import torch
import torch.distributed as dist
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

import rankwatch

rankwatch.init()

device = toy.join()
mesh = init_device_mesh(device.type, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
model = toy.model().to(device)
for block in model:
    parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(block, mesh=mesh["dp"])
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters())
for x, y in toy.loader(mesh["dp"].size(), mesh["dp"].get_local_rank()):
    mse_loss(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
