"""Means of many values over time, in a fixed amount of memory."""

import math
from collections.abc import Mapping

import numpy as np

from rankwatch.schema.overview import Series, Span
from rankwatch.state.window import Floats

# A chart can't show more points than the maximum, and is too coarse with fewer than the minimum.
MAX_BUCKETS, MIN_BUCKETS = 120, 30
MAX_CELLS = 1 << 19  # Buckets times values, so that 16,384 ranks take 4 MiB.
RECENT_SECONDS = 480.0  # Short enough that a fault which has just begun fills a visible part of the chart.


class Buckets:
    """Means over equal intervals of time, called buckets.

    When all are used, neighbouring pairs merge. Once they cover `limit_seconds`, the oldest are dropped instead.
    """

    def __init__(self, size: int, limit_seconds: float = math.inf) -> None:
        count = min(max(MAX_CELLS // max(size, 1), MIN_BUCKETS), MAX_BUCKETS) // 2 * 2
        self._sums = np.zeros((2, count, size), np.float32)  # Sums of value times seconds, and sums of seconds.
        self._limit_seconds = limit_seconds
        self._start: float | None = None
        self._width = 1.0
        self._used = 0
        self.dropped = False

    def add(self, start: float, end: float, values: Floats) -> None:
        """Record that these values held from `start` to `end`. NaN means unknown."""
        if not -math.inf < start < end < math.inf:
            return
        origin = self._make_room(start, end)
        first, last = max(int((start - origin) / self._width), 0), math.ceil((end - origin) / self._width)
        known = np.isfinite(values)
        values = np.where(known, values, 0)
        for index in range(first, min(last, self._sums.shape[1])):
            left = origin + index * self._width
            seconds = min(end, left + self._width) - max(start, left)
            self._sums[0, index] += values * seconds
            self._sums[1, index] += known * seconds
            self._used = max(self._used, index + 1)

    def means(self, values: slice | list[int] = slice(None)) -> Floats:
        """Return the means as an array of bucket by value."""
        totals, seconds = self._sums[:, : self._used, values]
        means: Floats = np.divide(totals, seconds, out=np.full_like(totals, np.nan), where=seconds > 0)
        return means

    def series(self, lines: Mapping[str, Floats]) -> Series:
        rounded = {
            name: [float(f"{value:.5g}") if math.isfinite(value) else None for value in line.tolist()]
            for name, line in lines.items()
        }
        return Series(self._start or 0.0, self._width, rounded)

    def _make_room(self, start: float, end: float) -> float:
        origin = start if self._start is None else self._start
        sums, count = self._sums, self._sums.shape[1]
        while end > origin + count * self._width and count * self._width < self._limit_seconds:
            sums[:, : count // 2] = sums[:, 0::2] + sums[:, 1::2]
            sums[:, count // 2 :] = 0
            self._width, self._used = 2 * self._width, (self._used + 1) // 2
        if (excess := math.ceil((end - origin) / self._width) - count) > 0:
            kept = max(count - excess, 0)
            sums[:, :kept] = sums[:, count - kept :]
            sums[:, kept:] = 0
            origin += excess * self._width
            self._used, self.dropped = max(self._used - excess, 0), True
        self._start = origin
        return origin


class Spans:
    """Buckets for the whole run, and finer ones for its last minutes."""

    def __init__(self, size: int) -> None:
        self._all = {Span.RUN: Buckets(size), Span.RECENT: Buckets(size, RECENT_SECONDS)}

    def add(self, start: float, end: float, values: Floats) -> None:
        for buckets in self._all.values():
            buckets.add(start, end, values)

    def distinct(self) -> dict[Span, Buckets]:
        """Return the buckets of each span. The recent span is left out while it is the same as the whole run."""
        return {span: buckets for span, buckets in self._all.items() if span is Span.RUN or buckets.dropped}
