"""Accumulates the steps from which the job's throughput is computed."""

import math
from dataclasses import dataclass, field

import numpy as np

from rankwatch.schema.profile import SKIPPED_STEPS
from rankwatch.schema.slot import Column
from rankwatch.state.peer_groups import PeerGroups
from rankwatch.state.window import PAUSE_SHARE, Batch

BIN_RATIO = 1.002  # So a percentile is within 0.1%, and rates that span a factor of 1,000 fill 3,500 bins.


@dataclass
class Amount:
    """A count of samples or tokens, with a histogram of their rate per step."""

    count: float = 0.0
    bins: dict[int, int] = field(default_factory=dict)  # Steps, by the logarithm of their rate.

    def add(self, count: float, seconds: float, steps: int) -> None:
        self.count += count * steps
        if count > 0 and seconds > 0:
            index = round(math.log(count / seconds, BIN_RATIO))
            self.bins[index] = self.bins.get(index, 0) + steps

    def percentiles(self, *shares: float) -> list[float]:
        indices = sorted(self.bins)
        reached = np.cumsum([self.bins[index] for index in indices])
        return [BIN_RATIO ** indices[reached.searchsorted(share * reached[-1])] for share in shares]


@dataclass
class StepTotals:
    """The totals of a set of steps."""

    steps: int = 0
    seconds: float = 0.0
    samples: Amount = field(default_factory=Amount)
    tokens: Amount = field(default_factory=Amount)

    def add(self, steps: int, seconds: float, samples: float, tokens: float) -> None:
        self.steps += steps
        self.seconds += seconds * steps
        self.samples.add(samples, seconds, steps)
        self.tokens.add(tokens, seconds, steps)


@dataclass
class ThroughputMeter:
    seconds: float = 0.0  # Of all counted steps, with their pauses.
    every: StepTotals = field(default_factory=StepTotals)  # All steps, minus their time in evaluation and checkpoints.
    unpaused: StepTotals = field(default_factory=StepTotals)  # Only the steps with next to no such pause.

    @property
    def training(self) -> StepTotals:
        """The steps to compute throughput from: those with no pause, if they are at least half of all steps.

        A pause also adds waiting and copying to other phases, so subtracting its own time isn't enough.
        """
        return self.unpaused if 2 * self.unpaused.steps >= self.every.steps else self.every

    def add_pause(self, seconds: float) -> None:
        """Count a pause that no step will end, such as a hang that led to a restart."""
        if self.seconds:  # Before the first counted step, it is part of starting up.
            self.seconds += max(seconds, 0.0)

    def add(self, batch: Batch, peer_groups: PeerGroups) -> None:
        means = batch.seconds.sum(axis=1, dtype=np.float64) / batch.seconds.shape[1]  # NaN if a rank is missing.
        pauses = np.fmax.reduce(batch.pauses, axis=1, initial=0)
        counts = (peer_groups.count_by_row(batch.values[:, :, index]) for index in (Column.SAMPLES, Column.TOKENS))
        figures = np.array([means, pauses, *counts]).T.tolist()
        for row, is_compiling, own in zip(batch.rows, batch.is_compiling, figures, strict=True):
            seconds, pause, samples, tokens = own
            if row.profiled or not seconds > 0 or row.step - row.steps < SKIPPED_STEPS or is_compiling:
                continue
            self.seconds += seconds * row.steps
            self.every.add(row.steps, max(seconds - pause, 0.0), samples, tokens)
            if pause <= PAUSE_SHARE * seconds:
                self.unpaused.add(row.steps, seconds - pause, samples, tokens)
