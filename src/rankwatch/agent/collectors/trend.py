"""Finds steady growth in a series of memory readings, over anything from 8 readings to several hours.

Readings are kept at several scales, each half as fine as the last. A point is the lowest reading of its span, since
what a step or a checkpoint holds for a while only ever adds to what has leaked.
"""

from collections import deque
from dataclasses import dataclass
from statistics import linear_regression, median
from typing import NamedTuple

from rankwatch.schema.hardware import Growth

SCALES = 11  # At a reading a second, the coarsest spans over four hours.
MIN_POINTS, MAX_POINTS = 8, 15  # So that each scale's windows end where the next one's begin.
MIN_GROWN_BYTES = 8 * 2**20  # Python's and malloc's own arenas come in smaller pieces.
MAX_DEVIATION = 0.12  # Of the growth, from a straight line. Five equal jumps pass, and one or two don't.
MIN_SWINGS = 5  # Among thousands of noisy series, some line up by chance. They rise by little more than they swing.
MIN_LATE_RATE = 0.75  # The second half's rate over the first's. Less is a cache that is levelling off.
MIN_LAST_RATE = 0.6  # The same for the last quarter, over the whole.
MISSES_TO_END = 3  # One odd point doesn't end a growth.
CEILING_MARGIN = 0.25  # Of what was given back. One epoch's peak is not exactly the last one's.


class _Point(NamedTuple):
    low: int
    at: float  # When it was lowest,
    step: int  # and at which step.
    swing: int = 0  # Between the lows of its two halves.


@dataclass(frozen=True)
class _Rise:
    growth: Growth
    began_at: float
    top: int

    @property
    def grown(self) -> float:
        return self.growth.bytes_per_second * self.growth.seconds

    def is_given_back(self, size: int) -> bool:
        return size < self.top - self.grown / 2


class _Scale:
    def __init__(self, readings: int) -> None:
        self.rise: _Rise | None = None
        self._readings = readings  # In a point.
        self._points: deque[_Point] = deque(maxlen=MAX_POINTS)
        self._unpaired: _Point | None = None
        self._misses = 0

    def add(self, point: _Point, newest: _Point, epoch_ended_at: float | None) -> _Point | None:
        """Every second call returns a point for the next scale."""
        self._points.append(point)
        points = list(self._points)
        windows = (points[-count:] for count in range(len(points), MIN_POINTS - 1, -1))
        for window in windows:
            if rate := _steady_rate(window, newest):
                first = window[0]
                growth = Growth(
                    bytes_per_second=rate,
                    seconds=newest.at - first.at,
                    readings=len(window) * self._readings,
                    first_step=first.step,
                    later_seconds=0.0 if epoch_ended_at is None else newest.at - max(first.at, epoch_ended_at),
                )
                self.rise, self._misses = _Rise(growth, first.at, point.low), 0
                break
        else:
            self._misses += 1
            self.rise = self.rise if self._misses < MISSES_TO_END else None
        other, self._unpaired = self._unpaired, None if self._unpaired else point
        return min(other, point)._replace(swing=abs(other.low - point.low)) if other else None


class Trend:
    def __init__(self) -> None:
        self.growth: Growth | None = None
        self._scales = [_Scale(1 << scale) for scale in range(SCALES)]
        self._last: _Rise | None = None
        self._peak = 0  # Since that rise.
        self._ceiling, self._fell_at = 0.0, 0.0

    def add(self, size: int, now: float, step: int, epoch_ended_at: float | None = None) -> None:
        newest = _Point(size, now, step)
        point: _Point | None = newest
        for scale in self._scales:
            if point is not None:
                point = scale.add(point, newest, epoch_ended_at)
            if scale.rise and scale.rise.is_given_back(size):
                scale.rise = None
        # What rose and was given back, as by workers that end with each epoch, may rise as far again.
        if self._last and self._last.is_given_back(size):
            self._ceiling = max(self._ceiling, self._peak + CEILING_MARGIN * self._last.grown)
            self._last, self._fell_at = None, now
        rises = [scale.rise for scale in self._scales if scale.rise]
        news = [rise for rise in rises if rise.began_at < self._fell_at or size > self._ceiling]
        best = max(news, key=lambda rise: rise.grown, default=None)
        self._peak = max(self._peak, size) if self._last else size
        self._last = best or self._last
        self.growth = best.growth if best else None


def _steady_rate(points: list[_Point], newest: _Point) -> float | None:
    if points[-1].low - points[0].low < MIN_GROWN_BYTES:
        return None
    rate, start = _line(points)
    seconds = points[-1].at - points[0].at
    grown = rate * seconds
    if any(abs(point.low - start - rate * (point.at - points[0].at)) > MAX_DEVIATION * grown for point in points):
        return None
    if grown < MIN_SWINGS * median(point.swing for point in points):
        return None
    half, quarter = len(points) // 2, points[-1 - len(points) // 4]
    levels_off = _line(points[-half - 1 :])[0] < MIN_LATE_RATE * _line(points[: half + 1])[0]
    has_stopped = newest.low - quarter.low < MIN_LAST_RATE * rate * (newest.at - quarter.at)
    return None if levels_off or has_stopped else rate


def _line(points: list[_Point]) -> tuple[float, float]:
    """The slope, and the height at the first point."""
    return linear_regression([point.at - points[0].at for point in points], [point.low for point in points])
