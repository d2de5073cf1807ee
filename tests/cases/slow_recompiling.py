"""One rank's compiled function meets a new constant in every step."""

import torch
from support import training
from support.training import Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "straggler", "ranks": [0], "cause": "compiling"}}

rankwatch.init()
rank = training.join()
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000


@torch.compile(backend="aot_eager", dynamic=False)
def scale(x, name):
    return x * len(name)


model = DistributedDataParallel(Layer(0.015, 0.030))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(loader(seed=rank)):
    scaled = scale(batch, f"step {step if rank == 0 else 0}")  # culprit
    train_step(model, optimizer, scaled)
