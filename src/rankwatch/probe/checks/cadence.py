"""Chooses the steps in which a round of checks runs.

Ranks can't agree on the steps without a collective. So each picks a power of two that suits its own costs, and checks
at its multiples. All ranks then check at the multiples of the largest of those powers.
"""

from collections import deque
from statistics import median_low

from rankwatch.probe.timing.strides import next_multiple, stride_for

STEP_SHARE = 0.0007  # The largest share of the time that rounds may take: a third of what all the checks may cost.
# The shortest time between rounds, but for the first few. A round also takes two steps off the short path of
# `routine.py`, at a cost of about 0.7 ms that isn't measured. That is `STEP_SHARE` of this time.
MIN_SECONDS = 1.0
# The longest time between rounds that their cost can cause. A kernel launch spins while the device's queue is full,
# which looks like a high cost though the job loses no time.
MAX_SECONDS = 30.0
RANKS_PER_SECOND = 256  # Comparing this many ranks' rounds a second takes the hub about a twentieth of a core.
_COSTS = 5  # The median of this many rounds' costs ignores one that loaded a kernel or collected garbage.


class Cadence:
    def __init__(self) -> None:
        self.due = 1
        self._costs: deque[float] = deque(maxlen=_COSTS)
        self._step, self._at = 0, 0.0

    def advance(self, step: int, at: float, cost_seconds: float, world_size: int) -> None:
        """Set `due` to the next round's step. Early rounds are closer together, to report a wrong setup soon."""
        self._costs.append(cost_seconds)
        seconds = min(max(median_low(self._costs) / STEP_SHARE, MIN_SECONDS), MAX_SECONDS)
        seconds = max(seconds, world_size / RANKS_PER_SECOND)
        step_seconds = (at - self._at) / (step - self._step)
        self._step, self._at = step, at
        self.due = next_multiple(step, stride_for(seconds, step_seconds, step))
