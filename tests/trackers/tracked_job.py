"""Opens tracker runs on the last rank, and logs its own points. Rank 0 is slow. It stops once told to."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import rankwatch

style = sys.argv[1]
dist.init_process_group("gloo")
tracks = dist.get_rank() == dist.get_world_size() - 1
if style != "before_init":
    rankwatch.init()
if tracks:
    import mlflow
    import wandb

    wandb.init()
    if style == "by_client":  # As Lightning does.
        client = mlflow.MlflowClient(os.environ.pop("MLFLOW_TRACKING_URI"))
        run_id = client.create_run("0").info.run_id
    else:
        client, run_id = mlflow.MlflowClient(), mlflow.start_run().info.run_id
rankwatch.init()

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
step, stop = 0, torch.zeros(1)
while not stop:
    time.sleep(0.02 if tracks else 0.12)
    optimizer.zero_grad()
    model(torch.full((2, 4), dist.get_rank() + step % 7 / 7)).square().mean().backward()
    optimizer.step()
    rankwatch.log(**{"reward": torch.tensor(0.5), "../odd (name)": 1})
    if tracks and step % 5 == 0:
        wandb.log({"mine": step}, step=step if style == "before_init" else None)
        client.log_metric(run_id, "mine", step, step=step)
    step += 1
    stop[0] = Path("stop").exists() or (style == "short" and step == 10)
    dist.all_reduce(stop)
if tracks:
    Path("steps.json").write_text(json.dumps(step))
    if style in ("before_init", "short"):
        wandb.finish()
        mlflow.end_run()
dist.destroy_process_group()
