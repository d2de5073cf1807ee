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
# For its first 20 seconds or so a watched job has its stacks sampled, which takes a core's time and is no part of a
# long run's cost.
WARM_UP_SECONDS = 25.0
TURNS_IN_SAMPLE = 8  # Bursts are averaged in runs of this many, so that work that follows only some steps counts.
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


def take_turns(trainers, seconds, burst_seconds, warm_up_steps=0):
    """Each trainer's samples over about this many seconds. The order is fixed, so that none runs twice in a row.

    They take turns during the warm-up too, or the change would look like a slowdown.
    """

    def sample():
        turns = [[trainer.run(steps) for trainer in trainers] for _ in range(TURNS_IN_SAMPLE)]
        return [Step(*map(fmean, zip(*bursts, strict=True))) for bursts in zip(*turns, strict=True)]

    for trainer in trainers:
        trainer.run(FIRST_STEPS)
    steps = math.ceil(burst_seconds / min(trainer.run(1).wall for trainer in trainers * 3))
    end = time.monotonic() + WARM_UP_SECONDS
    while time.monotonic() < end or trainers[0].steps < warm_up_steps:
        sample()
    samples, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        samples.append(sample())
    return list(zip(*samples, strict=True))


def added(plain, watched, clock):
    """The unwatched step, and the median difference between samples of the same turns. `clock` is a field of `Step`."""
    pairs = [(getattr(one, clock), getattr(other, clock)) for one, other in zip(plain, watched, strict=True)]
    return median(one for one, _ in pairs), median(other - one for one, other in pairs)


@contextmanager
def launching():
    """Gives the `Jobs` for some trainers, and ends whatever is left of them."""
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        yield jobs


def compare(step, ranks, clock, seconds, burst_seconds, device="cpu", warm_up_steps=0):
    """Launch a step unwatched and under rankwatch, and return what `added` does."""
    with launching() as jobs:
        plain, watched = (Trainer(jobs, tool, step, ranks, device) for tool in ("plain", "rankwatch"))
        bursts = take_turns([plain, watched], seconds, burst_seconds, warm_up_steps)
        watched.finish_watched()
    return added(*bursts, clock)
