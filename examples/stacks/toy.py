"""The model and data that these examples share. None of it uses rankwatch.

The model sleeps where a real one would compute, so several ranks fit on a laptop and each phase's time is known.
STEPS sets the length of a run, and SLOW_RANK gives that rank slow storage.
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

STEPS = int(os.environ.get("STEPS", 200))
SLOW_RANK = int(os.environ.get("SLOW_RANK", -1))
BATCH, WIDTH = 8, 32
FORWARD_SECONDS, BACKWARD_SECONDS = 0.01, 0.02  # The time that one block takes.


@torch.library.custom_op("toy::work", mutates_args=())
def work(x: torch.Tensor, seconds: float) -> torch.Tensor:
    time.sleep(seconds)
    return x.clone()


work.register_fake(lambda x, _seconds: torch.empty_like(x))
work.register_autograd(lambda _context, gradient: (work(gradient, BACKWARD_SECONDS), None))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return work(x + self.down(self.up(x).relu()), FORWARD_SECONDS)


def model():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block())


def read_slowly(seconds):
    if dist.is_initialized() and dist.get_rank() == SLOW_RANK:
        time.sleep(seconds)  # Slow storage.


class Samples(Dataset):
    def __init__(self, count):
        self.x = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        read_slowly(0.008)
        return self.x[index], self.x[index].flip(0)


def loader(replicas, replica):
    data = Samples(STEPS * BATCH * replicas)
    return DataLoader(data, BATCH, sampler=DistributedSampler(data, replicas, replica))


def join(**where):
    """Make the process group, and return this rank's device."""
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", **where)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())
