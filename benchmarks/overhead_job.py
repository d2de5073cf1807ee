"""The job that overhead.py times: one linear layer, fed by a DataLoader, under the tool that TOOL names.

It takes orders from a pipe: a number of steps, and the seconds to sleep in each. It answers with the mean step.
"""

import os
import time
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch
from torch.utils.data import DataLoader

tool, folder = os.environ["TOOL"], Path(os.environ["TEST_JOB"])
torch.set_num_threads(1)
device = os.environ["DEVICE"]
model = torch.nn.Linear(16, 1, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
loader = DataLoader([(torch.randn(8, 16, device=device), torch.randn(8, 1, device=device))] * 10**5, batch_size=None)
if tool == "rankwatch":
    import rankwatch

    rankwatch.init()
elif tool == "traceml":
    import traceml_ai

    traceml_ai.init(mode="auto")


def train(x, y):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()


def train_traced(x, y):
    with traceml_ai.trace_step(model):
        train(x, y)


step, cores = train_traced if tool == "traceml" else train, os.sched_getaffinity(0)
with (folder / "answers").open("w", buffering=1) as answers, (folder / "orders").open() as orders:
    for order in orders:
        steps, pause = map(float, order.split())
        # The monitor's processes inherit the first step's affinity, so only bursts are held to one core.
        os.sched_setaffinity(0, {max(cores)} if steps > 1 and not pause else cores)
        with torch.profiler.profile() if tool == "torch.profiler" else nullcontext():
            started = time.perf_counter()
            for x, y in islice(loader, int(steps)):
                step(x, y)
                if pause:
                    time.sleep(pause)
            seconds = (time.perf_counter() - started) / steps
        print(seconds, os.getpid(), file=answers)
