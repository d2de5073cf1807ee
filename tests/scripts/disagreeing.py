"""DDP under a loss scaler, with one silent fault after another as the test asks for them."""

import time

import torch
import torch.distributed as dist
from support import training
from support.training import WIDTH
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import rankwatch

FAULTS = ("weights", "same", "small", "skip", "nan", "end")

rank = training.join()
model = DistributedDataParallel(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=10)
# Its steps are too short to be timed on a busy machine.
rankwatch.init(ignore="straggler,imbalance,slowdown,work_changed")
faults, step, overflows = set(), 0, 0


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            seed = step * 3 + (0 if "same" in faults and rank == 2 else rank)
            size = 4 if "small" in faults and rank == 1 else 8
            yield torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(seed))


new = set()
for batch in DataLoader(Stream(), batch_size=None):
    if "skip" in new and rank == 0:
        new = set()
        continue
    if "weights" in new and rank == 2:
        model.module[2].bias.data += 0.01
    if "nan" in faults and rank == 1:
        batch[0, 0] = torch.nan
    with torch.autocast("cpu", torch.float16):
        loss = model(batch).float().square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scale = scaler.get_scale()
    scaler.update()
    overflows += scaler.get_scale() < scale
    time.sleep(0.005)
    step += 1
    asked = torch.tensor([training.signalled(fault) for fault in FAULTS], dtype=torch.int32)
    dist.broadcast(asked, 0)
    new = {fault for fault, is_asked in zip(FAULTS, asked.tolist(), strict=True) if is_asked} - faults
    faults |= new
    if "weights" in new and rank == 0:
        training.save("overflows", overflows)
    if "end" in faults:
        break
dist.destroy_process_group()
