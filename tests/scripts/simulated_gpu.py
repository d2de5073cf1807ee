"""DDP on simulated GPUs. Every host is equally fast, and blocks in a read-back. Rank 1's device is slow."""

import os
import time
from pathlib import Path

import torch.distributed as dist
from support import nvml, training
from support.sim_device import Device, Fabric, nccl_comm_hook
from torch.nn.parallel import DistributedDataParallel

import rankwatch

rank = training.join()
world_size = dist.get_world_size()
fabric = Fabric(Path(os.environ["TEST_JOB"], "fabric"), rank, world_size)
device = Device(meet=fabric, uuid=nvml.uuid(world_size - 1 - rank)).install()  # As with CUDA_VISIBLE_DEVICES reversed.
rankwatch.init(ignore="duplicate_data")  # No gradient is really reduced, so equal batches keep the weights equal.
model = DistributedDataParallel(training.Layer(0.020, 0.070 if rank == 1 else 0.040, device.spend))
model.register_comm_hook(device, nccl_comm_hook)
optimizer = training.CostlySGD(model.parameters(), 0.010, device.spend)
for batch in training.loader():
    training.train_step(model, optimizer, batch)
    device.item()
    assert not device.misuses
    while rank == 2 and training.signalled("hang") and not training.signalled("stuck"):
        time.sleep(1)
    if rank == 0 and training.signalled("stuck"):
        device.spend("forward", 1e6)
