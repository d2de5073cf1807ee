"""Tells whether the ranks' latest steps differ from their usual ones, in their time or in their work."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from rankwatch.agent.ranks.slot import SlotReader
from rankwatch.schema.phases import OWN_PHASES
from rankwatch.schema.slot import RECORD_NAMES, Column

SPAN_SECONDS = 1.2  # Steps are averaged over at least this long. It is just under the time between looks.
# What is usual is the median of the last spans. The fewest cover the 10 seconds that detectors need at the start. With
# the most, a change takes over 30 seconds to become usual, which is how long a small slowdown must last.
MIN_SPANS, MAX_SPANS = 7, 50
STEP_SHARE = 0.07  # The change in step time that counts. `slowdown` and `imbalance` need more.
OWN_SHARE = 0.03  # Of a step: how much more one rank's own work may change than another's. `straggler` needs 4%.
WORK_SHARE = 0.07  # The change in a step's work that counts. `throughput_mismatch` needs 10%.
_OWN_COLUMNS = [RECORD_NAMES.index(phase.value) for phase in OWN_PHASES]


class _Step(NamedTuple):
    """One rank's mean step."""

    seconds: float
    own_seconds: float
    samples: float
    tokens: float
    trainable_parameters: float
    backward_passes: float

    @classmethod
    def between(cls, before: Sequence[float], after: Sequence[float]) -> "_Step":
        steps = after[Column.STEP] - before[Column.STEP]
        timed_steps = max(after[Column.TIMED_STEPS] - before[Column.TIMED_STEPS], 1)
        return cls(
            (after[Column.SECONDS] - before[Column.SECONDS]) / steps,
            sum([after[column] - before[column] for column in _OWN_COLUMNS]) / timed_steps,
            (after[Column.SAMPLES] - before[Column.SAMPLES]) / steps,
            (after[Column.TOKENS] - before[Column.TOKENS]) / steps,
            after[Column.TRAINABLE_PARAMETERS],
            after[Column.BACKWARD_PASSES],
        )


class SpeedWatch:
    """Follows one set of ranks, which every call gives in the same order."""

    def __init__(self) -> None:
        self._totals: list[tuple[float, ...]] = []  # By rank, as of the end of the last span.
        self._span_began_at = -math.inf
        self._spans: deque[list[_Step]] = deque(maxlen=MAX_SPANS)
        self._usual: list[_Step] = []
        self._has_changed = True

    @property
    def usual_step_seconds(self) -> float:
        """0 until it is known."""
        return self._usual[0].seconds if self._usual else 0.0

    def has_changed(self, slots: Sequence[SlotReader], now: float) -> bool:
        """Whether the last span was unusual, or it is too early to tell. A span ends once every rank has stepped."""
        if now - self._span_began_at < SPAN_SECONDS:
            return self._has_changed
        totals = [record.totals for slot in slots if (record := slot.newest())]
        if len(totals) < len(slots):
            return True
        pairs = list(zip(self._totals, totals, strict=False))
        if all(before[Column.STEP] != after[Column.STEP] for before, after in pairs):
            self._totals, self._span_began_at = totals, now
            if pairs:
                self._add([_Step.between(*pair) for pair in pairs])
        return self._has_changed

    def _add(self, span: list[_Step]) -> None:
        self._spans.append(span)
        self._has_changed = not self._usual or _differ(span, self._usual)
        # While spans are like the usual one, it stays as it is. So a slow creep adds up to a change.
        if self._has_changed and len(self._spans) >= MIN_SPANS:
            by_rank = zip(*self._spans, strict=True)
            self._usual = [_Step._make(map(median_low, zip(*own, strict=True))) for own in by_rank]


def _differ(span: list[_Step], usual: list[_Step]) -> bool:
    extra = []
    for step, before in zip(span, usual, strict=True):
        if abs(step.seconds - before.seconds) > STEP_SHARE * before.seconds:
            return True
        for amount, earlier in zip(step[2:], before[2:], strict=True):
            if abs(amount - earlier) > WORK_SHARE * earlier:
                return True
        extra.append(step.own_seconds - before.own_seconds)
    return max(extra) - min(extra) > OWN_SHARE * usual[0].seconds
