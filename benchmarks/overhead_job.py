"""The job that turns.py drives: the step that STEP names, fed by a DataLoader, under the tool that TOOL names.

Each rank takes orders from a pipe: a number of steps, and the seconds to sleep in each. It answers with the mean step,
in seconds of wall time and of the training thread's CPU time.
"""

import os
import time
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from overhead_steps import STEPS
from torch.utils.data import DataLoader

DISTINCT_BATCHES, EPOCH_BATCHES = 251, 10**6


def settle_threads():
    """Keep the rank on one core, and let gloo's polling thread run only when the rank's other threads don't.

    With few cores that thread spins against them. A step then takes several times as long, and varies by half.
    """
    cores = sorted(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {cores[rank % len(cores)]})
        if (thread / "comm").read_text().strip() == "gloo_tcp_loop":
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))


tool, folder, rank = os.environ["TOOL"], Path(os.environ["TEST_JOB"]), int(os.environ["RANK"])
on_gpu = os.environ["DEVICE"] == "cuda"
device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
if tool == "rankwatch":
    import rankwatch

    rankwatch.init()
elif tool == "traceml":
    import traceml_ai

    traceml_ai.init(mode="auto")
torch.set_num_threads(1)
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(0)
model, train, make_batch = STEPS[os.environ["STEP"]](device)
if not on_gpu:
    settle_threads()
torch.manual_seed(1 + rank)
made = [make_batch() for _ in range(DISTINCT_BATCHES)]
batches = iter(DataLoader(made * (EPOCH_BATCHES // DISTINCT_BATCHES), batch_size=None))


def train_traced(x, y):
    with traceml_ai.trace_step(model):
        train(x, y)


step = train_traced if tool == "traceml" else train
with (folder / f"answers-{rank}").open("w", buffering=1) as answers, (folder / f"orders-{rank}").open() as orders:
    for order in orders:
        steps, pause = map(float, order.split())
        wall, cpu = time.perf_counter(), time.thread_time()
        for x, y in islice(batches, int(steps)):
            step(x, y)
            if pause:
                time.sleep(pause)
        if on_gpu:
            torch.cuda.synchronize()
        print((time.perf_counter() - wall) / steps, (time.thread_time() - cpu) / steps, os.getpid(), file=answers)
dist.destroy_process_group()
