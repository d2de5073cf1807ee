"""A transformer in mixed precision on GPU 0, with a loss scaler or under CUDA graphs. It times its own steps."""

import sys
import time

import torch
from support import training
from torch import nn

import rankwatch

WARM_STEPS, STEPS = 50, 300

rankwatch.init()
torch.manual_seed(0)
graphs = sys.argv[1] == "graphs"
layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
model = nn.Sequential(nn.Embedding(8192, 1024), nn.TransformerEncoder(layer, 2 if graphs else 8)).cuda()
forward = torch.compile(model, mode="reduce-overhead") if graphs else model
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
scaler = torch.amp.GradScaler(enabled=not graphs, init_scale=2.0**24)
loader = torch.utils.data.DataLoader(torch.randint(8192, (16 * (WARM_STEPS + STEPS), 512)), 16, pin_memory=True)
for step, tokens in enumerate(loader):
    if step == WARM_STEPS:
        torch.cuda.synchronize()
        started = time.perf_counter()
    with torch.autocast("cuda", torch.bfloat16 if graphs else torch.float16):
        loss = forward(tokens.cuda(non_blocking=True)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
torch.cuda.synchronize()
training.save("seconds", (time.perf_counter() - started) / STEPS)
