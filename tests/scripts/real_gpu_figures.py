"""Has a known loss, gradient norm and logged value on a GPU, where any synchronisation is an error."""

import time

import torch

import rankwatch

rankwatch.init()
weight = torch.nn.Parameter(torch.ones(1, device="cuda"))
optimizer, scaler = torch.optim.SGD([weight], lr=1e-9, fused=True), torch.amp.GradScaler()
for step in range(30):
    torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
    optimizer.zero_grad()
    scaler.scale(3 * weight.sum()).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_([weight], 1.0)
    scaler.step(optimizer)
    scaler.update()
    rankwatch.log(half=weight.detach() / 2)
    time.sleep(0.05)
torch.cuda.set_sync_debug_mode("default")
