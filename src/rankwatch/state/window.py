"""Holds the latest steps that can be used to judge speed, as one array that detectors read without copying."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from rankwatch.schema.measurements import SAVED_COLUMNS
from rankwatch.schema.phases import OWN_PHASES, PAUSE_PHASES, STEP_PHASES, Phase
from rankwatch.schema.rows import window_rows
from rankwatch.schema.slot import RECORD_NAMES, Column
from rankwatch.state.step_history import POINT_ROWS, Point, StepHistory

Floats = NDArray[np.floating]

PAUSE_SHARE = 0.02  # A step with a larger share of evaluation or checkpointing says nothing about speed.
# If this many consecutive rows have a pause, it is part of the work, as with rollouts or a teacher model.
ROUTINE_ROWS = 16
COMPILING_STEPS = 16  # Shapes settle within a few steps. Compiling after this many is a fault.
BATCH_CELLS = 1 << 16  # Rows times ranks that are processed at once. It bounds memory.
# Two more columns: the sum of a rank's own phases, and how many parameter groups the optimizers have stepped so far.
OWN, GROUPS = Column.SIZE, Column.SIZE + 1


def column(phase: Phase) -> int:
    """The index of a phase in a step record."""
    return Column.PHASES + STEP_PHASES.index(phase)


COLUMNS = {name: RECORD_NAMES.index(name) for name in SAVED_COLUMNS}  # Where a step record has each saved column.
_OWN_COLUMNS = np.array([column(phase) for phase in OWN_PHASES])
PAUSE_COLUMNS = [column(phase) for phase in PAUSE_PHASES]


@dataclass(frozen=True)
class Row:
    step: int  # The last step that the row covers.
    steps: int
    values: Floats  # Rank by `Column`, for one mean step. NaN where unknown.
    rates: tuple[tuple[float, ...], ...] = ()  # By rank.
    profiled: bool = False  # The profiler ran on some rank, which slows them all.
    earlier_steps: int = 0  # Steps from before the job's latest restart.


class Batch:
    """Consecutive rows of one attempt as one table, since a call of numpy costs more than a small job's row does."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        # Row by rank by `Column`. One row of a large job is too large to copy.
        self.values: Floats = np.array([row.values for row in rows]) if len(rows) > 1 else rows[0].values[None]
        self.seconds = self.values[:, :, Column.SECONDS]
        # Each rank's seconds in pause phases, such as evaluation and checkpoints.
        self.pauses: Floats = self.values.take(PAUSE_COLUMNS, axis=2).sum(axis=2)
        notable = PAUSE_SHARE * self.seconds
        # By row: whether any rank had a long pause, which keeps all the others waiting.
        self.has_pause: list[bool] = (self.pauses > notable).any(axis=1).tolist()
        self.is_compiling = [
            row.step <= COMPILING_STEPS and bool((row.values[:, Column.COMPILE_SECONDS] > notable[index]).any())
            for index, row in enumerate(rows)
        ]


def batches(rows: Sequence[Row]) -> Iterator[Batch]:
    """Cut rows of one attempt into batches of at most `BATCH_CELLS`."""
    size = max(BATCH_CELLS // len(rows[0].values), 1) if rows else 1
    return (Batch(rows[start : start + size]) for start in range(0, len(rows), size))


def parts_of(rows: Sequence[Row], least_seconds: float, most_parts: int) -> list[tuple[Sequence[Row], float]]:
    """Cut rows into parts of about equal training time. Each comes with the seconds of the rows that follow it."""
    if len(rows) < 2 or len({len(row.values) for row in rows}) > 1:
        return [(rows, 0.0)]
    longest = np.fmax.reduce([row.values[:, Column.SECONDS] for row in rows], axis=1, initial=0)
    ends = list(accumulate(seconds * row.steps for seconds, row in zip(longest.tolist(), rows, strict=True)))
    part_seconds = max(least_seconds, ends[-1] / most_parts)
    parts, start = [], 0
    while start < len(rows):
        stop = min(bisect_left(ends, (ends[start - 1] if start else 0) + part_seconds, start) + 1, len(rows))
        parts.append((rows[start:stop], ends[-1] - ends[stop - 1]))
        start = stop
    return parts


class Window:
    """The latest rows, without the first step and without steps that were paused, profiled or compiling."""

    def __init__(self, world_size: int) -> None:
        self._rows = window_rows(world_size)
        room = self._rows + self._rows // 4
        self._values = np.empty((GROUPS + 1, room, world_size), np.float32)
        self._steps = np.empty((2, room), np.intp)
        self._end = 0
        self._paused_rows = self._new_rows = 0
        self.history = StepHistory(world_size)
        # From every row, also those that are left out.
        self.rates: deque[tuple[int, tuple[tuple[float, ...], ...]]] = deque(maxlen=self._rows)

    def extend(self, batch: Batch) -> None:
        kept = []
        for index, row in enumerate(batch.rows):
            if row.rates:
                self.rates.append((row.step, row.rates))
            if not row.profiled:
                self._paused_rows = self._paused_rows + 1 if batch.has_pause[index] else 0
                if not (row.step <= 1 or batch.is_compiling[index] or 0 < self._paused_rows < ROUTINE_ROWS):
                    kept.append(index)
        while kept:
            if self._end == self._steps.shape[1]:
                for array in (self._values, self._steps):
                    array[:, : self._rows] = array[:, -self._rows :]
                self._end = self._rows
            room = self._steps.shape[1] - self._end
            part, kept = kept[:room], kept[room:]
            values = batch.values if len(part) == len(batch.rows) else batch.values[part]
            self._store([batch.rows[index] for index in part], values.transpose(2, 0, 1))

    def _store(self, rows: list[Row], values: Floats) -> None:
        """Write rows for which there is room. `values` is `Column` by row by rank."""
        new = slice(self._end, self._end + len(rows))
        groups = [max(len(row.rates[0]), len(row.rates[-1])) if row.rates else 0 for row in rows]
        self._values[:OWN, new] = values
        self._values[OWN, new] = self._values[_OWN_COLUMNS, new].sum(axis=0)
        self._values[GROUPS, new] = np.array(groups)[:, None]
        self._steps[:, new] = [row.step for row in rows], [row.steps for row in rows]
        first, self._end = self._end - self._new_rows, new.stop
        self._new_rows = (self._new_rows + len(rows)) % POINT_ROWS
        if first < self._end - self._new_rows:
            self._add_points(slice(first, self._end - self._new_rows))

    def _add_points(self, rows: slice) -> None:
        """Give the history the mean of every `POINT_ROWS` of these rows, if any rank that it keeps has timed them."""
        ranks = self.history.ranks
        values = self._values[:, rows].take(ranks, axis=2).reshape(GROUPS + 1, -1, POINT_ROWS, len(ranks))
        last_steps, steps = self._steps[:, rows].reshape(2, -1, POINT_ROWS)
        weights = steps[:, :, None].astype(np.float32) * ~np.isnan(values[OWN])
        known = weights.any(axis=1)
        means = np.nansum(values * weights, axis=2) / np.where(known, weights.sum(axis=1), np.float32("nan"))
        seconds = np.where(known, means[Column.SECONDS], 0).sum(axis=1)
        columns = last_steps[:, -1], steps.sum(axis=1), seconds, known.sum(axis=1)
        for index, (step, length, total, timed) in enumerate(zip(*(each.tolist() for each in columns), strict=True)):
            if timed:
                self.history.add(Point(step, length, total / timed, means[:, index].copy()))

    def view(self) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
        """Return each row's last step, its number of steps, and the values as `Column` by rank by row.

        The arrays are valid until the next call of `extend`.
        """
        rows = slice(max(self._end - self._rows, 0), self._end)
        return self._steps[0, rows], self._steps[1, rows], self._values[:, rows].transpose(0, 2, 1)
