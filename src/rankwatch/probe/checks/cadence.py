"""Picks the steps of the rounds.

Ranks can't confer, so each takes the multiples of a power of two that suits its own costs. Whatever the others
take, all meet at the multiples of the largest.
"""

from collections import deque
from statistics import median_low

STEP_SHARE = 0.0005  # Of the time, at most, for rounds. That is half of what all the checks may cost.
MIN_SECONDS = 0.25  # Between rounds. The slot's ring of checks is sized for it.
MAX_SECONDS = 30.0  # A launch spins while the device's queue is full, which passes for cost and loses no time.
RANKS_PER_SECOND = 256  # Whose rounds the hub compares, which takes it about a twentieth of a core.
_COSTS = 5  # A round that had to load a kernel or collect garbage is outvoted by the others.


class Cadence:
    def __init__(self) -> None:
        self.due = 1
        self._costs: deque[float] = deque(maxlen=_COSTS)
        self._step, self._at = 0, 0.0

    def advance(self, step: int, at: float, cost_seconds: float, world_size: int) -> None:
        """A round has ended. Early ones come sooner, so that a job that is set up wrong hears of it early."""
        self._costs.append(cost_seconds)
        seconds = min(max(median_low(self._costs) / STEP_SHARE, MIN_SECONDS), MAX_SECONDS)
        seconds = max(seconds, world_size / RANKS_PER_SECOND)
        step_seconds = (at - self._at) / (step - self._step)
        stride = 1
        while stride * step_seconds < seconds and 2 * stride <= step:
            stride *= 2
        self._step, self._at = step, at
        self.due = (step // stride + 1) * stride
