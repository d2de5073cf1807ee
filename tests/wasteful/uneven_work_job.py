"""Documents differ in length, and are dealt to the ranks in the order that they come. The cure deals them by length."""

import random

import torch
from support import training
from support.wasteful import CURED, timed
from torch.nn.parallel import DistributedDataParallel

import rankwatch

RANKS = 2
SECONDS_PER_TOKEN = 0.00005

rankwatch.init()
rank = training.join()
model = DistributedDataParallel(training.Layer())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
draw = random.Random(1)
for _ in timed(range(70)):
    sources = draw.sample([20, 100], 2)  # Neighbouring documents come from one source, and have similar lengths.
    lengths = [source + draw.randrange(10) for source in sources for _ in range(4)]
    ordered = sorted(lengths)
    tokens = sum(ordered[rank::4] + ordered[3 - rank :: 4] if CURED else lengths[4 * rank : 4 * rank + 4])
    model.module.forward_seconds = tokens * SECONDS_PER_TOKEN
    model.module.backward_seconds = 2 * tokens * SECONDS_PER_TOKEN
    training.train_step(model, optimizer, torch.randn(tokens, training.WIDTH) + rank)
torch.distributed.destroy_process_group()
