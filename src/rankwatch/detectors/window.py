"""The job's latest steps, as one array that the detectors read without copying."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwatch.schema.slot import Column

Floats = NDArray[np.floating]

MAX_ROWS, MIN_ROWS = 512, 32
MAX_CELLS = 1 << 17  # Ranks times rows. It bounds memory, and the time of one pass of the detectors.


@dataclass(frozen=True)
class Row:
    step: int  # The last of them.
    steps: int
    values: Floats  # Rank by `Column`, for one mean step. NaN where unknown.
    rates: tuple[tuple[float, ...], ...] = ()  # By rank.


class Window:
    def __init__(self, world_size: int) -> None:
        self._rows = min(max(MAX_CELLS // max(world_size, 1), MIN_ROWS), MAX_ROWS)
        room = self._rows + self._rows // 4
        self._values = np.empty((Column.SIZE, world_size, room), np.float32)
        self._steps = np.empty((2, room), np.intp)
        self._end = 0
        self.rates: deque[tuple[int, tuple[tuple[float, ...], ...]]] = deque(maxlen=self._rows)  # With their step.

    def append(self, row: Row) -> None:
        if self._end == self._steps.shape[1]:
            for array in (self._values, self._steps):
                array[..., : self._rows] = array[..., -self._rows :]
            self._end = self._rows
        self._values[:, :, self._end] = row.values.T
        self._steps[:, self._end] = row.step, row.steps
        self._end += 1
        if row.rates:
            self.rates.append((row.step, row.rates))

    def view(self) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
        """Each row's last step and number of steps, and `Column` by rank by row. Valid until the next append."""
        rows = slice(max(self._end - self._rows, 0), self._end)
        return self._steps[0, rows], self._steps[1, rows], self._values[:, :, rows]
