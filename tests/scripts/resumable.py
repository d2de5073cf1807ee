"""A job that saves a checkpoint, and resumes from it if there is one. It can forget a part of the state."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankwatch

parser = argparse.ArgumentParser()
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--save-after", type=int)
parser.add_argument("--die-after", type=int, help="in an attempt that didn't resume")
parser.add_argument("--step-seconds", type=float, default=0.02)
parser.add_argument("--forget", choices=["model", "optimizer", "scheduler", "position", "scale"])
parser.add_argument("--slow-node")
parser.add_argument("--api-key")
options = parser.parse_args()

rankwatch.init()
rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
inputs = torch.randn(16_000, 8)
data = TensorDataset(inputs, inputs @ torch.randn(8, 1) + 0.3 * torch.randn(len(inputs), 1))
loader = DataLoader(data, 32, sampler=DistributedSampler(data, world_size, rank))
model = trained = torch.nn.Linear(8, 1)
if world_size > 1:
    dist.init_process_group("gloo")
    trained = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1))
parts, step, scale = {"model": model, "optimizer": optimizer, "scheduler": scheduler}, 0, 1
if resumes := options.checkpoint.exists():
    saved = torch.load(options.checkpoint)
    for name in [name for name in parts if name != options.forget]:
        parts[name].load_state_dict(saved[name])
    optimizer.param_groups[0]["lr"] = scheduler.get_last_lr()[0]
    step, scale = saved["step"], 3 if options.forget == "scale" else 1  # As when the data's statistics are lost.

while step < options.steps:
    loader.sampler.set_epoch(step // len(loader))
    skipped = 0 if options.forget == "position" else step % len(loader)
    for index, (x, y) in enumerate(loader):
        if index < skipped or step >= options.steps:
            continue
        loss = torch.nn.functional.mse_loss(trained(x * scale), y)
        time.sleep(options.step_seconds * (3 if options.slow_node == os.environ.get("RANKWATCH_NODE", "") else 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        step += 1
        if step == options.save_after and not rank:
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, options.checkpoint)
        if step == options.die_after and not resumes and rank == world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
if world_size > 1:
    dist.destroy_process_group()
