"""Two NCCL ranks on GPU 0, with the wrapper and the fault that the arguments name. Rank 1 is the culprit."""

import os
import sys
import threading

import torch
import torch.distributed as dist
from support import training
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rankwatch

FAULT_STEP = 30
HOUR_IN_CYCLES = 7 * 10**12

wrapper, fault = sys.argv[1:]
rank = int(os.environ["RANK"])
# NCCL refuses two ranks of one host on one GPU. As two hosts, they talk through sockets on loopback.
os.environ |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
rankwatch.init(ignore="gpu_shared")
torch.cuda.set_device(0)
dist.init_process_group(os.environ.get("TEST_BACKEND", "nccl"))
torch.manual_seed(0)
model = nn.Sequential(training.Layer(0.010, 0.010), nn.Dropout(), training.Layer(0.010, 0.010)).cuda()
if wrapper == "fsdp2":
    for module in (model[0], model[2], model):
        fully_shard(module)
else:
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
slow_seconds = 0.050 if fault == "slow" and rank == 1 else 0.0

for step, batch in enumerate(training.loader(200 if fault == "none" else 10**6, slow_seconds, seed=rank), 1):
    batch = batch.cuda(non_blocking=True)
    if fault == "python after a batch":  # As a pipeline's stages exchange activations.
        sent, received = torch.ones(8, device="cuda"), torch.empty(8, device="cuda")
        transfers = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
    if rank == 1 and step == FAULT_STEP:
        if fault.startswith("python"):
            threading.Event().wait()  # python line
        elif fault == "device":
            torch.cuda._sleep(HOUR_IN_CYCLES)
        elif fault == "collective":
            dist.broadcast(torch.ones(2**20, device="cuda"), 0)  # collective line
        elif fault == "oom":
            torch.empty(2**42, device="cuda")  # oom line
        elif fault == "nan":
            batch = batch * torch.nan
        elif fault == "weights":
            model.module[2].linear.bias.data += 1
    loss = training.train_step(model, optimizer, batch)
    if step % 10 == 0 or fault == "slow":  # The layers' time is the host's, and must not hide in the device's wait.
        loss.item()  # The host runs ahead of a stuck collective until a read-back such as this.
if wrapper == "ddp":
    training.save(f"rank-{rank}", training.fingerprint(model))
del model
dist.destroy_process_group()
