"""One rank's shard of the data has sequences twice as long."""

import time

import torch
from support import training
from support.training import BATCH, WIDTH, Layer, train_step
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "straggler", "ranks": [1], "cause": "more_work"}}

rankwatch.init()
rank = training.join()


class Encoder(nn.Embedding):
    def forward(self, tokens):
        time.sleep(tokens.shape[1] * 0.0005)  # culprit
        return super().forward(tokens)


model = FullyShardedDataParallel(nn.Sequential(Encoder(10, WIDTH), Layer(0, 0.020)), device_id=torch.device("cpu"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    train_step(model, optimizer, torch.randint(10, (BATCH, 40 << rank)))
