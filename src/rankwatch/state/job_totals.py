"""Running totals for the whole job: samples, tokens, a histogram of step times, and where the ranks' time went."""

from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np

from rankwatch.schema.phases import Phase
from rankwatch.schema.script_facts import OBSERVED_RANKS, NodeSamples
from rankwatch.schema.slot import Column
from rankwatch.schema.status import Use
from rankwatch.state.critical_path import CriticalPath
from rankwatch.state.throughput_meter import ThroughputMeter
from rankwatch.state.window import PAUSE_COLUMNS, Row, column

# Histogram bounds from 1 ms to 800 s, about 25% apart, so that a quantile shows a change of that size.
STEP_BOUNDS_SECONDS = tuple(
    float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
)
STALLED_STEPS = 10  # A step this many times the usual length contains a pause, whatever its phase.
# So does a step of over 5 usual ones and over 20 s, which may be reported as a hang.
HUNG_STEPS, HUNG_SECONDS = 5, 20.0
USUAL_WEIGHT = 0.2  # Of the moving average. A lasting change becomes the usual step time within a few dozen steps.
_WAIT = column(Phase.WAIT)


def holds_pause(seconds: float, usual_seconds: float) -> bool:
    """Whether a step of this length is too long to be an ordinary slow one."""
    return seconds > STALLED_STEPS * usual_seconds or seconds > max(HUNG_STEPS * usual_seconds, HUNG_SECONDS)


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

    def add(self, row: Row) -> None:
        values = row.values[~np.isnan(row.values[:, Column.SECONDS])]
        if not values.size:
            return
        seconds = float(values[:, Column.SECONDS].sum()) / len(values)
        self.step_counts[bisect_left(STEP_BOUNDS_SECONDS, seconds)] += row.steps
        self.step_seconds += seconds * row.steps
        if row.step == 1:
            self.charge(Use.STARTUP, float(values[:, Column.SECONDS].sum()))
            return
        if row.profiled:
            useful = min(self.usual_step_seconds, seconds)
            self.charge(Use.USEFUL, useful * row.steps * len(values))
            self.charge(Use.PAUSES, (seconds - useful) * row.steps * len(values))
            return
        self.longest_step_seconds = max(self.longest_step_seconds, float(values[:, Column.SECONDS].max()) * row.steps)
        self._split(row, seconds)

    def keep_samples(self, agent: str, samples: NodeSamples) -> None:
        """Keep a node's samples for advice. A restarted agent has no stacks at first, so its earlier ones stay."""
        earlier = self.node_samples.pop(agent, samples)
        self.node_samples[agent] = samples if samples.samples or not earlier.samples else earlier
        for replaced in list(self.node_samples)[: -OBSERVED_RANKS - 1]:
            del self.node_samples[replaced]

    def charge(self, use: Use, rank_seconds: float) -> None:
        self.rank_seconds[use.value] += max(rank_seconds, 0.0)

    def _split(self, row: Row, seconds: float) -> None:
        """Divide a row's time among the `Use` categories.

        The shortest wait of any rank is counted as communication. Any longer wait is counted as waiting for stragglers.
        """
        values = row.values[~np.isnan(row.values[:, Column.SECONDS] + row.values[:, _WAIT])] * row.steps
        if not values.size:
            return
        total = values.sum(axis=0).tolist()
        pause = sum(total[index] for index in PAUSE_COLUMNS)
        communication = float(values[:, _WAIT].min()) * len(values)
        behind = total[_WAIT] - communication
        usual = self.usual_step_seconds or seconds
        self.usual_step_seconds = usual + USUAL_WEIGHT * (min(seconds, 2 * usual) - usual)
        if row.has_pause:
            pause, behind = pause + behind, 0.0
        elif holds_pause(seconds, usual):
            self.charge(Use.PAUSES, total[Column.SECONDS] * (1 - usual / seconds))
            self.charge(Use.USEFUL, total[Column.SECONDS] * usual / seconds)
            return
        lost = {Use.DATA: total[column(Phase.DATA)], Use.STRAGGLERS: behind, Use.COMMUNICATION: communication}
        for use, spent in (lost | {Use.PAUSES: pause}).items():
            self.charge(use, spent)
        self.charge(Use.USEFUL, total[Column.SECONDS] - pause - sum(lost.values()))
