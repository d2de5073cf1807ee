"""Keeps the job's speed over time, and the share of each step that each rank spent on its own work."""

import copy
import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rankwatch.schema.overview import HeatMap, Series, Span
from rankwatch.schema.phases import OWN_PHASES
from rankwatch.schema.slot import Column
from rankwatch.state.buckets import Buckets, Spans
from rankwatch.state.step_aligner import LATE_SECONDS
from rankwatch.state.window import Floats, Row, column

MAX_BANDS = 64  # Rows of the heat map. Each is then a few pixels high, so one slow rank of thousands still shows.
JITTER_SECONDS = 3.0  # Steps that reach the hub within this of when they were due are drawn with no gap before them.
MAX_GAPS = 256  # More than a chart has points.
_STEPS, _SAMPLES, _RANKS = range(3)
_READ = np.array([Column.SECONDS, Column.SAMPLES, *(column(phase) for phase in OWN_PHASES)])


@dataclass(frozen=True)
class SavedTrend:
    """The job's speed over the whole run, for a restarted hub. The ranks' shares are too large to save so often."""

    ranks: int
    end: float
    speed: Series
    gaps: list[tuple[float, float]]


class Trend:
    def __init__(self) -> None:
        self._ranks = 0
        self._spans = Spans(_RANKS)
        self.end = -math.inf  # When the last step ended.
        self._gaps: deque[tuple[float, float]] = deque(maxlen=MAX_GAPS)

    def add(self, rows: Sequence[Row], wall_time: float) -> None:
        """Add the rows that were completed at `wall_time`. The first step is left out, as it is from every mean."""
        rows = [row for row in rows if row.step > 1 and len(row.values) == len(rows[-1].values)]
        if not rows:
            return
        if len(rows[0].values) != self._ranks:
            self._ranks = len(rows[0].values)
            self._spans = Spans(_RANKS + self._ranks)
        steps = np.array([row.steps for row in rows], np.float32)[:, None, None]
        totals = (np.array([row.values for row in rows]).take(_READ, axis=2) * steps).sum(axis=0)
        seconds, samples, own = totals[:, 0], totals[:, 1], totals[:, 2:].sum(axis=1)
        known = np.isfinite(seconds) & (seconds > 0)
        if not known.any():
            return
        taken = float(seconds[known].mean())
        rates = sum(row.steps for row in rows) / taken, float(samples[known].mean()) * self._ranks / taken
        # If some rank never ended the step, as at the start of a hang, the row came late because it waited for that
        # rank.
        held_seconds = 0.0 if known.all() else LATE_SECONDS
        start = wall_time - taken
        if -JITTER_SECONDS < start - self.end < JITTER_SECONDS + held_seconds:
            start = self.end
        elif -math.inf < self.end < start:
            self._gaps.append((self.end, start))
        self.end = start + taken
        self._spans.add(start, self.end, np.concatenate([rates, own / np.where(known, seconds, np.nan)]))

    def saved(self) -> SavedTrend | None:
        """None until a step has been added."""
        if not math.isfinite(self.end):
            return None
        return SavedTrend(self._ranks, self.end, _speed(self._spans.distinct()[Span.RUN], 1.0), list(self._gaps))

    def resume(self, saved: SavedTrend) -> None:
        """Go on from what an earlier hub saved. Each rank's share is unknown until then."""
        self._ranks, self._spans, self.end = saved.ranks, Spans(_RANKS + saved.ranks), saved.end
        self._gaps.extend(saved.gaps)
        speed, values = saved.speed, np.full(_RANKS + saved.ranks, np.nan)
        for index, rates in enumerate(zip(*speed.lines.values(), strict=True)):
            start, values[:_RANKS] = speed.start + index * speed.width_seconds, np.array(rates, float)
            self._spans.add(start, min(start + speed.width_seconds, saved.end), values)

    def gap_around(self, wall_time: float) -> tuple[float, float] | None:
        """Return the start and end of the gap between steps that contains this time, as at a restart, or None."""
        return next((gap for gap in self._gaps if gap[0] <= wall_time <= gap[1]), None)

    def with_pauses(self, pauses: Mapping[tuple[float, float], Collection[int]]) -> "Trend":
        """Return a copy with zero speed in each (start, end), and with that pause's culprits a whole step behind.

        This trend is left as it is, since a step that ends an open pause will cover the same time.
        """
        paused = copy.deepcopy(self) if pauses else self
        for (start, end), culprits in pauses.items():
            own = np.isin(np.arange(self._ranks), list(culprits))
            paused._spans.add(start, end, np.concatenate([(0.0, 0.0), own]))
        return paused

    def pace(self, counted_ratio: float) -> dict[Span, Series]:
        """Steps and samples a second. `counted_ratio` is the job's samples over the sum of its ranks' samples."""
        return {span: _speed(buckets, counted_ratio) for span, buckets in self._spans.distinct().items()}

    def heat(self, peers: Iterable[list[int]]) -> dict[Span, HeatMap]:
        groups = [[rank for rank in group if 0 <= rank < self._ranks] for group in peers]
        return {span: self._heat(buckets, groups) for span, buckets in self._spans.distinct().items()}

    def of_rank(self, rank: int, peers: list[int]) -> dict[Span, Series]:
        """One rank's seconds of own work in a step, with its peers' median and the whole step."""
        found = {}
        for span, buckets in self._spans.distinct().items() if 0 <= rank < self._ranks else ():
            steps, share = buckets.means([_STEPS, _RANKS + rank]).T
            usual = usual_of(buckets.means([_RANKS + peer for peer in peers if 0 <= peer < self._ranks]))
            found[span] = buckets.series({"own": share / steps, "peers": usual / steps, "step": 1 / steps})
        return found

    def _heat(self, buckets: Buckets, groups: list[list[int]]) -> HeatMap:
        shares = buckets.means(slice(_RANKS, None))
        per_band = max(math.ceil(self._ranks / MAX_BANDS), 1)
        bands = math.ceil(self._ranks / per_band)
        behind = np.full((len(shares), bands * per_band), np.nan, np.float32)
        for group in groups:
            behind[:, group] = shares[:, group] - usual_of(shares[:, group])[:, None]
        percent = np.nan_to_num(np.clip(100 * behind, 0, 100), nan=-1).reshape(len(shares), bands, per_band)
        worst = percent.argmax(axis=2) + per_band * np.arange(bands)
        return HeatMap(per_band, percent.max(axis=2).round().astype(int).T.tolist(), worst.T.tolist())


def _speed(buckets: Buckets, counted_ratio: float) -> Series:
    steps, samples = buckets.means(slice(_RANKS)).T
    return buckets.series({"steps_per_second": steps, "samples_per_second": samples * counted_ratio})


def usual_of(values: Floats) -> Floats:
    """Each row's lower median, ignoring NaN. With one slow rank of two, the lower median is the healthy one."""
    if not values.size:
        return np.full(len(values), np.nan)
    middle = np.maximum(np.isfinite(values).sum(axis=1) - 1, 0) // 2
    usual: Floats = np.sort(values, axis=1)[np.arange(len(values)), middle]
    return usual
