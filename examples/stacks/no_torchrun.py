"""DDP on ranks that Slurm or MPI starts. Set MASTER_ADDR and MASTER_PORT, and then:

srun -n2 python examples/stacks/no_torchrun.py
mpirun -n 2 python examples/stacks/no_torchrun.py
"""

import os

import torch
import torch.distributed as dist
import toy
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import rankwatch

rankwatch.init()

rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["SLURM_PROCID"])
ranks = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ["SLURM_NTASKS"])
device = toy.join(rank=rank, world_size=ranks)
model = DistributedDataParallel(toy.model().to(device))
optimizer = torch.optim.AdamW(model.parameters())
for x, y in toy.loader(ranks, rank):
    mse_loss(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
