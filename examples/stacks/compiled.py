"""DDP with torch.compile of the model, of the optimizer or of the whole step.

torchrun --standalone --nproc-per-node=2 examples/stacks/compiled.py model|optimizer|step [BACKEND]
"""

import sys

import torch
import torch.distributed as dist
import toy
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import rankwatch

rankwatch.init()

if len(sys.argv) < 2:
    sys.exit(__doc__)
part, backend = [*sys.argv[1:], "inductor"][:2]
device = toy.join()
model = DistributedDataParallel(toy.model().to(device))
optimizer = torch.optim.AdamW(model.parameters())


def compile_if(name, function):
    return torch.compile(function, backend=backend) if name == part else function


def train(x, y):
    mse_loss(forward(x), y).backward()
    update()
    optimizer.zero_grad()


forward, update, step = compile_if("model", model), compile_if("optimizer", optimizer.step), compile_if("step", train)
for x, y in toy.loader(dist.get_world_size(), dist.get_rank()):
    step(x.to(device), y.to(device))
if dist.get_rank() == 0:
    counters = torch._dynamo.utils.counters
    print(f"{counters['stats']['unique_graphs']} graphs, {sum(counters['graph_break'].values())} graph breaks")
dist.destroy_process_group()
