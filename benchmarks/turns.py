"""Launches one job under several tools, which take turns at bursts of steps so that all meet the same noise."""

import math
import os
import select
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.jobs import Jobs, free_port

SCRIPT = Path(__file__).with_name("overhead_job.py")
FIRST_STEPS = 6  # DDP has rebuilt its buckets by then, and the compiler has finished.
# Early in a run the probe hashes batches and reads most losses, and the monitors' processes are starting. That is no
# part of a long run's cost.
WARM_UP_SECONDS = 2.0
POLL_SECONDS = 0.5


class Step(NamedTuple):
    """The mean step of a burst, in seconds."""

    wall: float
    cpu: float  # Of the training thread.


class Trainer:
    """A job that takes steps when it is told to."""

    def __init__(self, jobs, tool, step, ranks, device="cpu"):
        options = [f"--master-port={free_port()}", f"--nproc-per-node={ranks}"]
        if tool == "traceml":
            launcher = ["-c", "from traceml_ai.launcher.cli import main; main()", "run", *options]
        else:
            launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", *options]
        self.launched_at = time.monotonic()
        self.job = jobs.start([sys.executable, *launcher, SCRIPT], TOOL=tool, STEP=step, DEVICE=device)
        self._orders = [self._pipe(f"orders-{rank}") for rank in range(ranks)]
        self._answers = [self._pipe(f"answers-{rank}") for rank in range(ranks)]
        self.steps, self.rank_pids = 0, []

    def order(self, steps, pause=0.0):
        self.steps += steps
        for pipe in self._orders:
            pipe.write(f"{steps} {pause}\n".encode())

    def answer(self):
        """Wait for the last order, and return the mean over the ranks."""
        walls, cpus, pids = zip(*map(self._read, self._answers), strict=True)
        self.rank_pids = list(map(int, pids))
        return Step(fmean(map(float, walls)), fmean(map(float, cpus)))

    def run(self, steps):
        self.order(steps)
        return self.answer()

    def finish_watched(self):
        """End a job under rankwatch, and make sure that the figures are those of a working probe."""
        for pipe in self._orders:
            pipe.close()
        if not self.job.finish().said(f"after {self.steps:,} steps") or self.job.said("turned off"):
            raise SystemExit(f"not every step was watched:\n{self.job.console}")

    def _pipe(self, name):
        os.mkfifo(self.job.folder / name)
        return (self.job.folder / name).open("r+b", buffering=0)  # Opened both ways, it doesn't wait for the job.

    def _read(self, pipe):
        while not select.select([pipe], [], [], POLL_SECONDS)[0]:
            if self.job.process.poll() is not None:
                raise SystemExit(f"the job has ended:\n{self.job.console}")
        return pipe.read(select.PIPE_BUF).split()


def take_turns(trainers, seconds, burst_seconds):
    """Each trainer's bursts over about this many seconds. The order is fixed, so that none runs twice in a row."""

    def run_all(steps):
        for trainer in trainers:
            trainer.order(steps)
        for trainer in trainers:
            trainer.answer()

    run_all(FIRST_STEPS)
    step_seconds = min(trainer.run(1).wall for trainer in trainers * 3)
    run_all(math.ceil(WARM_UP_SECONDS / step_seconds))
    step_seconds = min(trainer.run(1).wall for trainer in trainers * 3)
    steps = math.ceil(burst_seconds / step_seconds)
    rounds, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        rounds.append([trainer.run(steps) for trainer in trainers])
    return list(zip(*rounds, strict=True))


def added(plain, watched, clock):
    """The unwatched step, and the median difference between neighbouring bursts. `clock` is a field of `Step`."""
    pairs = [(getattr(one, clock), getattr(other, clock)) for one, other in zip(plain, watched, strict=True)]
    return median(one for one, _ in pairs), median(other - one for one, other in pairs)


@contextmanager
def launching():
    """Gives the `Jobs` for some trainers, and ends whatever is left of them."""
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        yield jobs


def compare(step, ranks, clock, seconds, burst_seconds, device="cpu"):
    """Launch a step unwatched and under rankwatch, and return what `added` does."""
    with launching() as jobs:
        plain, watched = (Trainer(jobs, tool, step, ranks, device) for tool in ("plain", "rankwatch"))
        bursts = take_turns([plain, watched], seconds, burst_seconds)
        watched.finish_watched()
    return added(*bursts, clock)
