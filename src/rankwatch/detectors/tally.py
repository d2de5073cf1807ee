"""The job's own running totals."""

from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np

from rankwatch.detectors.window import Row
from rankwatch.schema.slot import Column

# From 1 ms to 800 s, with a step of about a quarter, so that a quantile shows a change of that size.
STEP_BOUNDS_SECONDS = tuple(
    float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
)


@dataclass
class Tally:
    samples: float = 0.0
    tokens: float = 0.0
    step_counts: list[int] = field(default_factory=lambda: [0] * (len(STEP_BOUNDS_SECONDS) + 1))
    step_seconds: float = 0.0
    longest_step_seconds: float = 0.0  # Leaving out the first.

    def add(self, row: Row) -> None:
        known = row.values[~np.isnan(row.values[:, Column.SECONDS]), Column.SECONDS]
        if not known.size:
            return
        seconds = float(np.median(known))
        self.step_counts[bisect_left(STEP_BOUNDS_SECONDS, seconds)] += row.steps
        self.step_seconds += seconds * row.steps
        if row.step > 1:
            self.longest_step_seconds = max(self.longest_step_seconds, float(known.max()) * row.steps)
