"""Two stages of two replicas under 1F1B, whose gradients are averaged by hand."""

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import rankwatch

CASE = {"ranks": 4, "steps": 110, "samples": 110 * 2 * 8}

rankwatch.init()
rank = training.join()
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
index = mesh["pp"].get_local_rank()
model = Layer(0.006, 0.012)
stage = PipelineStage(model, index, 2, torch.device("cpu"), group=mesh["pp"].get_group())
schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01 / (1 + index))
for batch in loader(110, seed=mesh["dp"].get_local_rank()):
    optimizer.zero_grad()
    schedule.step(batch) if index == 0 else schedule.step(target=batch)
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, group=mesh["dp"].get_group())
    optimizer.step()
dist.destroy_process_group()
