"""Finds steady growth in a series of memory readings, over anything from 8 readings to several hours.

Readings are kept at several scales, each half as detailed as the one before. A point is the lowest reading of its span,
since memory that a step or a checkpoint holds briefly only adds to what has leaked.
"""

from collections import deque
from dataclasses import dataclass
from statistics import linear_regression, median
from typing import NamedTuple

from rankwatch.schema.hardware import Growth

SCALES = 11  # At a reading a second, the coarsest spans over four hours.
MIN_POINTS, MAX_POINTS = 8, 15  # So that each scale's windows end where the next one's begin.
MIN_GROWN_BYTES = 8 * 2**20  # Less growth may be Python or malloc adding an arena.
# How far a point may lie from a straight line, as a share of the growth. Five equal jumps pass as steady growth, and
# one or two don't.
MAX_DEVIATION = 0.12
# Growth must be this many times the noise between readings. Among thousands of noisy series some line up by chance, but
# those rise by little more than their noise.
MIN_SWINGS = 5
MIN_LATE_RATE = 0.75  # The second half's rate over the first's. Less is a cache that is levelling off.
MIN_LAST_RATE = 0.6  # The last quarter's rate over the whole window's. Less is growth that has stopped.
MISSES_TO_END = 3  # Growth ends after this many points that don't fit it, so that one outlier doesn't end it.
# Memory that was freed may grow back to its earlier peak, plus this share of the earlier growth, without counting as a
# leak. One epoch's peak is never exactly the last one's.
CEILING_MARGIN = 0.25


class _Point(NamedTuple):
    low: int
    at: float  # The time of the lowest reading.
    step: int  # The step of the lowest reading.
    swing: int = 0  # The difference between the lows of the span's two halves, as a measure of noise.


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
    def __init__(self, readings: int, min_grown: int) -> None:
        self._min_grown = min_grown
        self.rise: _Rise | None = None
        self._readings = readings  # How many readings one point stands for.
        self._points: deque[_Point] = deque(maxlen=MAX_POINTS)
        self._unpaired: _Point | None = None
        self._misses = 0

    def add(self, point: _Point, newest: _Point, epoch_ended_at: float | None) -> _Point | None:
        """Add a point and update `rise`. Every second call returns a merged point for the next coarser scale."""
        self._points.append(point)
        points = list(self._points)
        windows = (points[-count:] for count in range(len(points), MIN_POINTS - 1, -1))
        for window in windows:
            if rate := _steady_rate(window, newest, self._min_grown):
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
    def __init__(self, min_grown: int = MIN_GROWN_BYTES) -> None:
        """`min_grown` is the least growth that counts, in the readings' unit. The default is for bytes."""
        self.growth: Growth | None = None
        self._scales = [_Scale(1 << scale, min_grown) for scale in range(SCALES)]
        self._last: _Rise | None = None
        self._peak = 0  # The highest reading since `_last` was found.
        self._ceiling, self._fell_at = 0.0, 0.0

    def add(self, size: int, now: float, step: int, epoch_ended_at: float | None = None) -> None:
        newest = _Point(size, now, step)
        point: _Point | None = newest
        for scale in self._scales:
            if point is not None:
                point = scale.add(point, newest, epoch_ended_at)
            if scale.rise and scale.rise.is_given_back(size):
                scale.rise = None
        # Memory that grew and was freed, as by workers that end with each epoch, may harmlessly grow as far again.
        if self._last and self._last.is_given_back(size):
            self._ceiling = max(self._ceiling, self._peak + CEILING_MARGIN * self._last.grown)
            self._last, self._fell_at = None, now
        rises = [scale.rise for scale in self._scales if scale.rise]
        news = [rise for rise in rises if rise.began_at < self._fell_at or size > self._ceiling]
        best = max(news, key=lambda rise: rise.grown, default=None)
        self._peak = max(self._peak, size) if self._last else size
        self._last = best or self._last
        self.growth = best.growth if best else None


def _steady_rate(points: list[_Point], newest: _Point, min_grown: int) -> float | None:
    """The bytes per second by which the points grow, or None if they don't grow steadily."""
    if points[-1].low - points[0].low < min_grown:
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
    """The least-squares line through the points: its slope, and its height at the first point."""
    return linear_regression([point.at - points[0].at for point in points], [point.low for point in points])
