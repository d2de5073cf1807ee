"""The job that `rankwatch doctor` runs. Each phase takes a set time, which the job also measures without rankwatch."""

import json
import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import rankwatch
from rankwatch import api

STEPS = 30
DATA_SECONDS = (0.010, 0.035)  # By rank, so that rank 0 waits for rank 1.
FORWARD_SECONDS, BACKWARD_SECONDS, OPTIMIZER_SECONDS = 0.020, 0.030, 0.010
PHASES = ("data", "forward", "backward", "wait", "optimizer")
CALIBRATION_CYCLES = 10**8  # About 50 ms on a GPU, which is far longer than a kernel's launch.


class Host:
    """Spends and measures time on the CPU."""

    def spend(self, seconds: float) -> None:
        time.sleep(seconds)

    def mark(self) -> Any:
        return time.perf_counter()

    def between(self, start: Any, end: Any) -> float:
        return float(end - start)

    def settle(self) -> None:
        """Wait for queued work to finish. The CPU queues none."""


class Gpu(Host):
    """Spends time in kernels, which the host doesn't wait for. A monitor that timed only the host would miss it."""

    def __init__(self) -> None:
        for _ in range(3):  # The first rounds bring the clock up.
            start = self.mark()
            torch.cuda._sleep(CALIBRATION_CYCLES)
            end = self.mark()
            self.settle()
        self._hertz = CALIBRATION_CYCLES / self.between(start, end)

    def spend(self, seconds: float) -> None:
        torch.cuda._sleep(int(seconds * self._hertz))

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1e3

    def settle(self) -> None:
        torch.cuda.synchronize()


def train(rank: int, device: torch.device, clock: Host) -> list[list[Any]]:
    """Train, and return for each step the time marks between which its `PHASES` lie."""
    marks: list[list[Any]] = []

    class Samples(Dataset[torch.Tensor]):
        def __len__(self) -> int:
            return STEPS

        def __getitem__(self, index: int) -> torch.Tensor:
            time.sleep(DATA_SECONDS[rank])
            return torch.full((8,), float(rank + index))

    class Optimizer(torch.optim.Optimizer):
        def step(self, closure: Any = None) -> Any:
            clock.spend(OPTIMIZER_SECONDS)

    def costly_backward(_gradient: torch.Tensor) -> None:
        clock.spend(BACKWARD_SECONDS)
        marks[-1].append(clock.mark())

    model = DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
    optimizer = Optimizer(model.parameters(), {"lr": 0.1})
    batches = iter(DataLoader(Samples()))
    for _ in range(STEPS):
        marks.append([clock.mark()])
        batch = next(batches)
        marks[-1].append(clock.mark())
        loss = model(batch.to(device)).sum()
        clock.spend(FORWARD_SECONDS)
        loss.register_hook(costly_backward)
        marks[-1].append(clock.mark())
        loss.backward()
        marks[-1].append(clock.mark())
        optimizer.step()
        marks[-1].append(clock.mark())
        clock.settle()
    return marks


def main() -> None:
    rankwatch.init()
    rank, on_gpu = int(os.environ["RANK"]), sys.argv[1] == "cuda"
    if on_gpu:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if on_gpu and dist.is_nccl_available() else "gloo")
    clock = Gpu() if on_gpu else Host()
    marks = train(rank, torch.device("cuda", rank) if on_gpu else torch.device("cpu"), clock)
    steps = [[clock.between(*pair) for pair in pairwise(own)] for own in marks[1:]]
    found = {
        "seconds": {phase: median_low(times) for phase, times in zip(PHASES, zip(*steps, strict=True), strict=True)},
        "hooks": {hook.name: not hook.broken for hook in api._probe.hooks} if api._probe else {},
    }
    Path(__file__).with_name(f"rank-{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
