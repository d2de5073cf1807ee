"""A real hub, fed the reports of a job of any size that exists only as numbers, on a clock of its own."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from rankwatch.hub.http import routes
from rankwatch.hub.hub import Hub
from rankwatch.runs import run_folder
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import GpuReading, NodeMemory, StepRecord, Usage
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.state.window import column
from support.reports import node, rank
from support.serving import serving

GIB = 2**30
TOKEN = "the-jobs-token"
SECONDS = {"data": 0.05, "forward": 0.3, "backward": 0.5, "optimizer": 0.05}  # With the network's, a step is 1 s.
NETWORK_SECONDS = 0.1


class Fleet:
    def __init__(
        self,
        ranks,
        folder=None,
        run="llama-7",
        host="node-{}",
        noise=0.005,
        seed=0,
        info=None,
        step_seconds=1,
        **settings,
    ):
        self.step_seconds, self._unsent, self._odd_rates = step_seconds, [], {}
        self.size, self.host, self.noise, self.info = ranks, host, noise, info
        self.now, self.step = 1000.0, 0
        self.rank_bytes = np.full(ranks, 6 * GIB)
        self._random = np.random.default_rng(seed)
        self._totals = np.zeros((ranks, Column.SIZE))
        self._epoch = time.time() - 3600
        self.hub = Hub(Settings(**settings), run, lambda: self.now)
        self.hub.started_at = self._epoch + self.now
        if folder is not None:
            self.path = run_folder.create(folder, run_folder.Manifest(format=run_folder.FORMAT, run=run))
            self.hub.record_in(self.path)

    def clock(self):
        return mock.patch("rankwatch.hub.hub.time", SimpleNamespace(time=lambda: self._epoch + self.now))

    def train(self, steps, who=slice(None), samples=8, reported=1, odd_rate=None, **extra_seconds):
        """Agents report after every `reported` steps. `odd_rate` is a rank whose learning rate is halved."""
        for _ in range(steps):
            change = np.zeros_like(self._totals)
            for phase, seconds in SECONDS.items():
                change[:, column(Phase(phase))] = seconds * self._random.normal(1, self.noise, self.size)
            for phase, seconds in extra_seconds.items():
                change[who, column(Phase(phase))] += seconds
            own = change.sum(axis=1)
            change[:, Column.SECONDS] = seconds = own.max() + NETWORK_SECONDS
            change[:, column(Phase.WAIT)] = seconds - own
            change *= self.step_seconds
            change[:, [Column.STEP, Column.TIMED_STEPS, Column.SAMPLES]] = 1, 1, samples
            self._totals += change
            self.step, self.now = self.step + 1, self.now + float(seconds) * self.step_seconds
            self._odd_rates[self.step] = odd_rate
            if self.step % reported:
                self._unsent.append(self._totals.tolist())
            else:
                self.report()
        return self

    def report(self, **fields):
        ranks = [
            rank(
                number,
                self.size,
                [StepRecord(tuple(totals), (self._rate(number, totals[Column.STEP]),)) for totals in own if self.step],
                info=self.info,
                gpu=number % 8,
                trainer=Usage(0.0, int(self.rank_bytes[number])),
                **{"phase": Phase.BACKWARD} | fields,
            )
            for number, own in enumerate(zip(*self._unsent, self._totals.tolist(), strict=True))
        ]
        self._unsent, self._odd_rates = [], {}
        for first in range(0, self.size, 8):
            own = ranks[first : first + 8]
            memory = NodeMemory(128 * GIB - int(self.rank_bytes[first : first + 8].sum()), 128 * GIB)
            gpus = tuple(_gpu(index) for index in range(len(own)))
            ended = not fields.get("alive", True)
            report = node(*own, name=self.host.format(first // 8), gpus=gpus, memory=memory, ended=ended)
            self.hub.job.apply(report, self.now)
        with self.clock():
            self.hub.tick()
        return self

    def _rate(self, number, step):
        return 3e-4 * min(step / 40, 1) / (2 if self._odd_rates.get(step) == number else 1)

    def finish(self):
        self.report(state=RankState.FINISHED, alive=False)
        with self.clock(), ThreadPoolExecutor() as aside:  # This thread may have a loop running.
            aside.submit(asyncio.run, self.hub.consider_ending()).result()
        return self


def _gpu(index):
    return GpuReading(
        index=index,
        uuid=f"GPU-{index}",
        name="NVIDIA H100 80GB HBM3",
        utilization_ratio=0.97,
        memory_used_bytes=61 * GIB,
        memory_total_bytes=80 * GIB,
        power_watts=630.0,
        temperature_celsius=60.0 + index,
        sm_clock_hertz=1.98e9,
    )


@contextmanager
def served(fleet):
    with fleet.clock(), serving(routes.public_app(fleet.hub, TOKEN)) as found:
        yield found
