"""Ray Train on two workers. FAULT makes rank 1 `slow` or `raise`, and INIT has the training function call `init()`."""

import os
import tempfile
import time

import ray
import ray.train.torch
import torch
from ray.train import RunConfig, ScalingConfig

STEPS = 200


def train(config):
    if config["init"]:
        import rankwatch

        rankwatch.init()
    rank = ray.train.get_context().get_world_rank()
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    rows = torch.randn(STEPS * 4, 8, generator=torch.Generator().manual_seed(rank))
    for step, batch in enumerate(torch.utils.data.DataLoader(rows, batch_size=4)):
        time.sleep(0.02)
        if rank == 1 and config["fault"] == "slow":
            time.sleep(0.04)  # slow line
        if rank == 1 and config["fault"] == "raise" and step == 50:
            raise ValueError("a bad batch")  # failing line
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


with tempfile.TemporaryDirectory() as folder:  # A short path, since Ray keeps Unix sockets there.
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=80_000_000, _temp_dir=folder)
    try:
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"fault": os.environ.get("FAULT"), "init": os.environ.get("INIT")},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=f"{folder}/results"),
        ).fit()
    finally:
        ray.shutdown()
