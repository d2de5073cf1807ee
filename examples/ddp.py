"""A plain DDP script, watched by one line.

torchrun --standalone --nproc-per-node=2 examples/ddp.py
curl -s localhost:29590/metrics | grep phase_seconds
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankwatch

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=3000)
steps = parser.parse_args().steps

rankwatch.init()

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

torch.manual_seed(0)
features = torch.randn(64 * dist.get_world_size() * steps, 32)
data = TensorDataset(features, features[:, :10].argmax(dim=1))
loader = DataLoader(data, batch_size=64, sampler=DistributedSampler(data))

layers = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
model = DistributedDataParallel(layers.to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for step, (x, y) in enumerate(loader, 1):
    loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 500 == 0 and dist.get_rank() == 0:
        print(f"step {step}  loss {loss.item():.3f}")

dist.destroy_process_group()
