"""A job on a real GPU with the waste that the argument names, or cured of it. Two NCCL ranks share GPU 0."""

import os
import sys
import time
from contextlib import nullcontext

import torch
from support import training
from support.wasteful import CURED, timed
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankwatch

kind = sys.argv[1]
rankwatch.init(ignore="gpu_shared")
torch.cuda.set_device(0)
if kind == "communication":
    # NCCL refuses two ranks of one host on one GPU. As two hosts, they talk through sockets on loopback.
    os.environ |= {"NCCL_HOSTID": f"host-{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    training.join("nccl")
    model, rows, passes = DistributedDataParallel(nn.Linear(4096, 4096).cuda()), 8192, 8 if CURED else 1
else:
    model, rows, passes = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))).cuda(), 4096, 1
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
batch = torch.randn(rows, 4096, device="cuda")
for index in timed(range(1, 401), warm_up=8):
    with nullcontext() if index % passes == 0 else model.no_sync():
        loss = model(batch).square().mean()
        loss.backward()  # communication line
    if index % passes == 0:
        optimizer.step()
        optimizer.zero_grad()
    if index in (8, 400) or (kind == "host_sync" and not CURED):
        loss.item()  # host_sync line
    if kind == "host_sync":
        time.sleep(0.010)
