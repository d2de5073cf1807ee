"""Adds up the steps that the throughput figure is made from."""

import math
from dataclasses import dataclass, field

import numpy as np

from rankwatch.schema.profile import SKIPPED_STEPS
from rankwatch.schema.slot import Column
from rankwatch.state.peer_groups import PeerGroups
from rankwatch.state.window import PAUSE_SHARE, Row

BIN_RATIO = 1.002  # So a percentile is within 0.1%, and rates that span a factor of 1,000 fill 3,500 bins.


@dataclass
class Amount:
    """Samples or tokens."""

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
class Stretch:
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
    every: Stretch = field(default_factory=Stretch)  # All of them, each less its evaluation and checkpoints.
    unpaused: Stretch = field(default_factory=Stretch)

    @property
    def training(self) -> Stretch:
        """A pause also brings waiting and copying that are in other phases, so its step is left out where it can be."""
        return self.unpaused if 2 * self.unpaused.steps >= self.every.steps else self.every

    def add(self, row: Row, peer_groups: PeerGroups) -> None:
        values = row.values
        seconds = float(values[:, Column.SECONDS].sum(dtype=np.float64)) / len(values)  # NaN if a rank is missing.
        if row.profiled or not seconds > 0 or row.step - row.steps < SKIPPED_STEPS or row.is_compiling:
            return
        pause = float(np.fmax.reduce(row.pauses, initial=0))
        samples, tokens = (peer_groups.count_by_rank(values[:, index]) for index in (Column.SAMPLES, Column.TOKENS))
        self.seconds += seconds * row.steps
        self.every.add(row.steps, max(seconds - pause, 0.0), samples, tokens)
        if pause <= PAUSE_SHARE * seconds:
            self.unpaused.add(row.steps, seconds - pause, samples, tokens)
