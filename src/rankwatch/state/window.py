"""Holds the latest steps that can be used to judge speed, as one array that detectors read without copying."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property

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

    @cached_property
    def pauses(self) -> Floats:
        """Each rank's seconds in pause phases, such as evaluation and checkpoints."""
        seconds: Floats = self.values.take(PAUSE_COLUMNS, axis=1).sum(axis=1)
        return seconds

    @cached_property
    def has_pause(self) -> bool:
        """Whether any rank had a long pause, which keeps all the others waiting."""
        return bool(np.count_nonzero(self.pauses > PAUSE_SHARE * self.values[:, Column.SECONDS]))

    @property
    def is_compiling(self) -> bool:
        if self.step > COMPILING_STEPS:
            return False
        return bool((self.values[:, Column.COMPILE_SECONDS] > PAUSE_SHARE * self.values[:, Column.SECONDS]).any())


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

    def append(self, row: Row) -> None:
        if row.rates:
            self.rates.append((row.step, row.rates))
        if row.profiled:
            return
        values = row.values.T
        self._paused_rows = self._paused_rows + 1 if row.has_pause else 0
        if row.step <= 1 or row.is_compiling or 0 < self._paused_rows < ROUTINE_ROWS:
            return
        if self._end == self._steps.shape[1]:
            for array in (self._values, self._steps):
                array[:, : self._rows] = array[:, -self._rows :]
            self._end = self._rows
        self._values[:OWN, self._end] = values
        self._values[OWN, self._end] = values[_OWN_COLUMNS].sum(axis=0)
        self._values[GROUPS, self._end] = max(len(row.rates[0]), len(row.rates[-1])) if row.rates else 0
        self._steps[:, self._end] = row.step, row.steps
        self._end += 1
        self._new_rows = (self._new_rows + 1) % POINT_ROWS
        if not self._new_rows:
            self.history.add(self._last_point())

    def _last_point(self) -> Point | None:
        """The mean of the last rows, or None if no rank that the history keeps has timed them."""
        rows = slice(self._end - POINT_ROWS, self._end)
        values, steps = self._values[:, rows].take(self.history.ranks, axis=2), self._steps[1, rows]
        weights = steps[:, None].astype(np.float32) * ~np.isnan(values[OWN])
        if not (known := weights.any(axis=0)).any():
            return None
        means = np.nansum(values * weights, axis=1) / np.where(known, weights.sum(axis=0), np.float32("nan"))
        seconds = float(means[Column.SECONDS, known].mean())
        return Point(int(self._steps[0, self._end - 1]), int(steps.sum()), seconds, means)

    def view(self) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
        """Return each row's last step, its number of steps, and the values as `Column` by rank by row.

        The arrays are valid until the next append.
        """
        rows = slice(max(self._end - self._rows, 0), self._end)
        return self._steps[0, rows], self._steps[1, rows], self._values[:, rows].transpose(0, 2, 1)
