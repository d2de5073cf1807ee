"""A pipeline of two stages and two microbatches, with each stage replicated.

torchrun --standalone --nproc-per-node=4 examples/stacks/pipeline.py
"""

import torch
import torch.distributed as dist
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import mse_loss

import rankwatch

rankwatch.init()

device = toy.join()
mesh = init_device_mesh(device.type, (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
index = mesh["pp"].get_local_rank()
block = toy.model()[index].to(device)
fully_shard(block, mesh=mesh["dp"])
schedule = Schedule1F1B(PipelineStage(block, index, 2, device, group=mesh["pp"].get_group()), 2, mse_loss)
optimizer = torch.optim.AdamW(block.parameters())
for x, y in toy.loader(mesh["dp"].size(), mesh["dp"].get_local_rank()):
    if index == 0:
        schedule.step(x.to(device))
    else:
        schedule.step(target=y.to(device))
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
