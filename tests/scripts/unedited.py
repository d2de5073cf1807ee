"""Two ranks of DDP that never import rankwatch, unless a flag says how they call `init()` after making their group.

Under torchrun it is a rank. Otherwise it starts its ranks itself, by the method in `--start`.
"""

import argparse
import json
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from support import training
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--start", choices=["spawn", "fork", "rerun"], default="fork")
parser.add_argument("--init", type=json.loads, help="the keywords")
parser.add_argument("--init-on", type=int, nargs="*", default=[0, 1])
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--local_rank", type=int)
arguments = parser.parse_args()


def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    if arguments.init is not None and rank in arguments.init_on:
        import rankwatch

        rankwatch.init(**arguments.init)
    model = DistributedDataParallel(training.Layer(0.01))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in training.loader(arguments.steps, seed=rank):
        training.train_step(model, optimizer, batch)
    del model  # If DDP holds the last reference to a gloo group, torch can deadlock as it joins the group's threads.
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]))
    elif arguments.start == "rerun":  # As Lightning does.
        with subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"RANK": "1"}):
            train(0)
    else:
        torch.multiprocessing.start_processes(train, nprocs=2, start_method=arguments.start)
