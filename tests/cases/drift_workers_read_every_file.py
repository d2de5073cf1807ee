"""Each of three loader workers reads all of its rank's files, and adds noise of its own to the samples.

The twin gives each worker a third of the files.
"""

import os
from itertools import islice

import torch
import torch.distributed as dist
from support import training
from support.training import BATCH, WIDTH, Layer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "duplicate_data", "cause": "workers", "ranks": [0, 1]},
    "says": "the 3 loader workers",
}
TWIN = "TWIN" in os.environ

rankwatch.init()
rank = training.join()


class Files(IterableDataset):
    def __iter__(self):
        files, worker = range(rank, 600, 2), get_worker_info()
        for file in files[worker.id :: worker.num_workers] if TWIN else files:
            generator = torch.Generator().manual_seed(file)
            for features in torch.randn(50, WIDTH, generator=generator):
                label = torch.randint(WIDTH, (), generator=generator)
                yield {"features": features + 0.1 * torch.randn(WIDTH), "label": label}


model = DistributedDataParallel(Layer(0.004, 0.008))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in islice(DataLoader(Files(), BATCH, num_workers=3), 150):
    nn.functional.cross_entropy(model(batch["features"]), batch["label"]).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
