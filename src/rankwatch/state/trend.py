"""The job's pace over time, and the share of it that each rank spent on its own work."""

import copy
import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from rankwatch.schema.overview import HeatMap, Series, Span
from rankwatch.schema.phases import OWN_PHASES
from rankwatch.schema.slot import Column
from rankwatch.state.buckets import Buckets, Spans
from rankwatch.state.step_aligner import LATE_SECONDS
from rankwatch.state.window import Floats, Row, column

MAX_BANDS = 64  # So that a band is a few pixels high, and one slow rank of thousands still shows.
JITTER_SECONDS = 3.0  # Steps that reach the hub this near to when they were due follow the last ones with no gap.
MAX_GAPS = 256  # More than a chart has points.
_STEPS, _SAMPLES, _RANKS = range(3)
_READ = [Column.SECONDS, Column.SAMPLES, *(column(phase) for phase in OWN_PHASES)]


class Trend:
    def __init__(self) -> None:
        self._ranks = 0
        self._spans = Spans(_RANKS)
        self.end = -math.inf  # Of the last step.
        self._gaps: deque[tuple[float, float]] = deque(maxlen=MAX_GAPS)

    def add(self, rows: Sequence[Row], wall_time: float) -> None:
        """The rows that were completed at one moment. A first step is left out, as in every mean."""
        rows = [row for row in rows if row.step > 1 and len(row.values) == len(rows[-1].values)]
        if not rows:
            return
        if len(rows[0].values) != self._ranks:
            self._ranks = len(rows[0].values)
            self._spans = Spans(_RANKS + self._ranks)
        totals = np.sum([row.values[:, _READ] * row.steps for row in rows], axis=0)
        seconds, samples, own = totals[:, 0], totals[:, 1], totals[:, 2:].sum(axis=1)
        known = np.isfinite(seconds) & (seconds > 0)
        if not known.any():
            return
        taken = float(seconds[known].mean())
        rates = sum(row.steps for row in rows) / taken, float(samples[known].mean()) * self._ranks / taken
        # A step that some rank never ended, as at the start of a hang, was held back for that rank.
        held_seconds = 0.0 if known.all() else LATE_SECONDS
        start = wall_time - taken
        if -JITTER_SECONDS < start - self.end < JITTER_SECONDS + held_seconds:
            start = self.end
        elif -math.inf < self.end < start:
            self._gaps.append((self.end, start))
        self.end = start + taken
        self._spans.add(start, self.end, np.concatenate([rates, own / np.where(known, seconds, np.nan)]))

    def gap_around(self, wall_time: float) -> tuple[float, float] | None:
        """The stretch between two steps that no step covers, as at a restart, if that time is in one."""
        return next((gap for gap in self._gaps if gap[0] <= wall_time <= gap[1]), None)

    def with_pauses(self, pauses: Mapping[tuple[float, float], Collection[int]]) -> "Trend":
        """A copy with a pace of zero in each (start, end), and that pause's culprits a whole step behind.

        This trend is left as it is, since a step that ends an open pause will cover the same time.
        """
        paused = copy.deepcopy(self) if pauses else self
        for (start, end), culprits in pauses.items():
            own = np.isin(np.arange(self._ranks), list(culprits))
            paused._spans.add(start, end, np.concatenate([(0.0, 0.0), own]))
        return paused

    def pace(self, counted_ratio: float) -> dict[Span, Series]:
        """`counted_ratio` is the job's samples over the sum of its ranks' samples."""
        found = {}
        for span, buckets in self._spans.distinct().items():
            steps, samples = buckets.means(slice(_RANKS)).T
            found[span] = buckets.series({"steps_per_second": steps, "samples_per_second": samples * counted_ratio})
        return found

    def heat(self, peers: Iterable[list[int]]) -> dict[Span, HeatMap]:
        groups = [[rank for rank in group if 0 <= rank < self._ranks] for group in peers]
        return {span: self._heat(buckets, groups) for span, buckets in self._spans.distinct().items()}

    def of_rank(self, rank: int, peers: list[int]) -> dict[Span, Series]:
        """Seconds of own work in a step, beside its peers' median."""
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


def usual_of(values: Floats) -> Floats:
    """Each row's lower median, of what is known: with one slow rank of two, that is the healthy one."""
    if not values.size:
        return np.full(len(values), np.nan)
    middle = np.maximum(np.isfinite(values).sum(axis=1) - 1, 0) // 2
    usual: Floats = np.sort(values, axis=1)[np.arange(len(values)), middle]
    return usual
