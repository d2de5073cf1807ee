"""The middle stage of a pipeline, which has no peer, turns slower than it was."""

import time

import torch
from support import training
from support.training import Layer, loader
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import rankwatch

CASE = {"ranks": 3, "expect": {"kind": "straggler", "ranks": [1], "phase": "forward"}}

rankwatch.init()
rank = training.join()


class Stage(Layer):
    slow = False

    def forward(self, x):
        if self.slow:
            time.sleep(0.02)  # culprit
        return super().forward(x)


model = Stage(0.005, 0.010)
schedule = ScheduleGPipe(PipelineStage(model, rank, 3, torch.device("cpu")), 2, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader()):
    model.slow = rank == 1 and step >= 90
    schedule.step(*[batch] * (rank == 0), **{"target": batch} if rank == 2 else {})
    optimizer.step()
