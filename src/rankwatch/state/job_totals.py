"""Running totals for the whole job: samples, tokens, a histogram of step times, and where the ranks' time went."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankwatch.schema.phases import Phase
from rankwatch.schema.script_facts import OBSERVED_RANKS, NodeSamples
from rankwatch.schema.status import Use
from rankwatch.state.critical_path import CriticalPath
from rankwatch.state.throughput_meter import ThroughputMeter
from rankwatch.state.window import Batch, Row, column

# Histogram bounds from 1 ms to 800 s, about 25% apart, so that a quantile shows a change of that size.
STEP_BOUNDS_SECONDS = tuple(
    float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
)
STALLED_STEPS = 10  # A step this many times the usual length contains a pause, whatever its phase.
# So does a step of over 5 usual ones and over 20 s, which may be reported as a hang.
HUNG_STEPS, HUNG_SECONDS = 5, 20.0
USUAL_WEIGHT = 0.2  # Of the moving average. A lasting change becomes the usual step time within a few dozen steps.
_DATA, _WAIT = column(Phase.DATA), column(Phase.WAIT)


def holds_pause(seconds: float, usual_seconds: float) -> bool:
    """Whether a step of this length is too long to be an ordinary slow one."""
    return seconds > STALLED_STEPS * usual_seconds or seconds > max(HUNG_STEPS * usual_seconds, HUNG_SECONDS)


class _Sums(NamedTuple):
    """One row's seconds in a mean step, added up over its ranks."""

    ranks: float
    seconds: float
    longest_seconds: float  # Of any one rank.
    # The rest are of the ranks whose phases are known.
    timed_ranks: float
    timed_seconds: float
    data_seconds: float
    pause_seconds: float
    wait_seconds: float
    least_wait_seconds: float  # Of any one rank.


def _sums_of(batch: Batch) -> list[_Sums]:
    seconds, wait = batch.seconds, batch.values[:, :, _WAIT]
    known, timed = ~np.isnan(seconds), ~np.isnan(seconds + wait)
    columns = (
        known.sum(axis=1),
        np.where(known, seconds, 0).sum(axis=1),
        np.fmax.reduce(seconds, axis=1),
        timed.sum(axis=1),
        *np.where(timed, [seconds, batch.values[:, :, _DATA], batch.pauses, wait], 0).sum(axis=2),
        np.where(timed, wait, np.inf).min(axis=1),
    )
    return list(map(_Sums._make, np.array(columns).T.tolist()))


@dataclass
class JobTotals:
    samples: float = 0.0
    tokens: float = 0.0
    step_counts: list[int] = field(default_factory=lambda: [0] * (len(STEP_BOUNDS_SECONDS) + 1))
    step_seconds: float = 0.0
    longest_step_seconds: float = 0.0  # Leaving out the first.
    usual_step_seconds: float = 0.0
    meter: ThroughputMeter = field(default_factory=ThroughputMeter)
    rank_seconds: dict[str, float] = field(default_factory=lambda: {use.value: 0.0 for use in Use})
    critical_path: CriticalPath = field(default_factory=CriticalPath)
    node_samples: dict[str, NodeSamples] = field(default_factory=dict)  # By agent, with the latest last.

    def add(self, batch: Batch) -> None:
        for row, sums, has_pause in zip(batch.rows, _sums_of(batch), batch.has_pause, strict=True):
            if sums.ranks:
                self._add_row(row, sums, has_pause)

    def keep_samples(self, agent: str, samples: NodeSamples) -> None:
        """Keep a node's samples for advice. A restarted agent has no stacks at first, so its earlier ones stay."""
        earlier = self.node_samples.pop(agent, samples)
        self.node_samples[agent] = samples if samples.samples or not earlier.samples else earlier
        for replaced in list(self.node_samples)[: -OBSERVED_RANKS - 1]:
            del self.node_samples[replaced]

    def charge(self, use: Use, rank_seconds: float) -> None:
        if rank_seconds > 0:
            self.rank_seconds[use] += rank_seconds

    def _add_row(self, row: Row, sums: _Sums, has_pause: bool) -> None:
        seconds = sums.seconds / sums.ranks
        self.step_counts[bisect_left(STEP_BOUNDS_SECONDS, seconds)] += row.steps
        self.step_seconds += seconds * row.steps
        if row.step == 1:
            self.charge(Use.STARTUP, sums.seconds)
        elif row.profiled:
            useful = min(self.usual_step_seconds, seconds)
            self.charge(Use.USEFUL, useful * row.steps * sums.ranks)
            self.charge(Use.PAUSES, (seconds - useful) * row.steps * sums.ranks)
        else:
            self.longest_step_seconds = max(self.longest_step_seconds, sums.longest_seconds * row.steps)
            if sums.timed_ranks:
                self._split(sums, seconds, row.steps, has_pause)

    def _split(self, sums: _Sums, seconds: float, steps: int, has_pause: bool) -> None:
        """Divide a row's time among the `Use` categories.

        The shortest wait of any rank is counted as communication. Any longer wait is counted as waiting for stragglers.
        """
        total, data, pause = sums.timed_seconds * steps, sums.data_seconds * steps, sums.pause_seconds * steps
        communication = sums.least_wait_seconds * sums.timed_ranks * steps
        behind = sums.wait_seconds * steps - communication
        usual = self.usual_step_seconds or seconds
        self.usual_step_seconds = usual + USUAL_WEIGHT * (min(seconds, 2 * usual) - usual)
        if has_pause:
            pause, behind = pause + behind, 0.0
        elif holds_pause(seconds, usual):
            self.charge(Use.PAUSES, total * (1 - usual / seconds))
            self.charge(Use.USEFUL, total * usual / seconds)
            return
        self.charge(Use.DATA, data)
        self.charge(Use.STRAGGLERS, behind)
        self.charge(Use.COMMUNICATION, communication)
        self.charge(Use.PAUSES, pause)
        self.charge(Use.USEFUL, total - pause - data - behind - communication)
