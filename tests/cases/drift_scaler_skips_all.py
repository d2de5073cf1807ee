"""From step 30 a penalty takes the root of 0. Its gradient is NaN at any scale, so the loss scaler skips every step.

The twin adds a little under the root, and its scaler skips only until it has found its scale.
"""

import os

import torch
import torch.distributed as dist
from support import training
from support.training import Layer, loader
from torch.nn.parallel import DistributedDataParallel

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "not_learning", "cause": "skipped_steps", "ranks": []},
    "says": "skipped every update of AdamW",
}
TWIN = "TWIN" in os.environ

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(Layer(0.004, 0.008))
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**36)
for step, batch in enumerate(loader(220, seed=rank)):
    with torch.autocast("cpu", torch.float16):
        output = model(batch).float()
    loss = output.square().mean()
    if step >= 30:
        loss = loss + ((output * (output > 1)).square().sum() + 1e-6 * TWIN).sqrt()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
dist.destroy_process_group()
