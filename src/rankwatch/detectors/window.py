"""The latest steps on which speed may be judged, as one array that the detectors read without copying."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwatch.schema.phases import OWN_PHASES, STEP_PHASES, Phase
from rankwatch.schema.slot import Column

Floats = NDArray[np.floating]

MAX_ROWS, MIN_ROWS = 512, 32
MAX_CELLS = 1 << 17  # Ranks times rows. It bounds memory, and the time of one pass of the detectors.
PAUSE_SHARE = 0.02  # A step with more evaluation or checkpointing than this says nothing of speed,
ROUTINE_ROWS = 16  # unless so many in a row have it, as with rollouts or a teacher model.
COMPILING_STEPS = 16  # Shapes settle within a few. Compiling that goes on after these is a fault.
OWN = Column.SIZE  # One more column, for the sum of a rank's own phases.


def column(phase: Phase) -> int:
    return Column.PHASES + STEP_PHASES.index(phase)


COLUMNS = {  # Those that are saved, in the step log and in step tables.
    "seconds": Column.SECONDS,
    "samples": Column.SAMPLES,
    "tokens": Column.TOKENS,
    **{phase.value: column(phase) for phase in STEP_PHASES},
}
_OWN_COLUMNS = [column(phase) for phase in OWN_PHASES]


def has_pause(values: Floats) -> bool:
    """Whether any rank evaluated or saved for long in a step, which keeps them all waiting. Rank by `Column`."""
    pauses = values[:, column(Phase.EVAL)] + values[:, column(Phase.CHECKPOINT)]
    return bool((pauses > PAUSE_SHARE * values[:, Column.SECONDS]).any())


@dataclass(frozen=True)
class Row:
    step: int  # The last of them.
    steps: int
    values: Floats  # Rank by `Column`, for one mean step. NaN where unknown.
    rates: tuple[tuple[float, ...], ...] = ()  # By rank.
    profiled: bool = False  # On any rank, which slows them all.


class Window:
    """Leaves out the first step, and steps with a pause in them."""

    def __init__(self, world_size: int) -> None:
        self._rows = min(max(MAX_CELLS // max(world_size, 1), MIN_ROWS), MAX_ROWS)
        room = self._rows + self._rows // 4
        self._values = np.empty((OWN + 1, room, world_size), np.float32)
        self._steps = np.empty((2, room), np.intp)
        self._end = 0
        self._paused_rows = 0
        self.rates: deque[tuple[int, tuple[tuple[float, ...], ...]]] = deque(maxlen=self._rows)  # Of every row.

    def append(self, row: Row) -> None:
        if row.rates:
            self.rates.append((row.step, row.rates))
        if row.profiled:
            return
        values = row.values.T
        small = PAUSE_SHARE * values[Column.SECONDS]
        self._paused_rows = self._paused_rows + 1 if has_pause(row.values) else 0
        compiling = row.step <= COMPILING_STEPS and (values[Column.COMPILE_SECONDS] > small).any()
        if row.step <= 1 or compiling or 0 < self._paused_rows < ROUTINE_ROWS:
            return
        if self._end == self._steps.shape[1]:
            for array in (self._values, self._steps):
                array[:, : self._rows] = array[:, -self._rows :]
            self._end = self._rows
        self._values[:OWN, self._end] = values
        self._values[OWN, self._end] = values[_OWN_COLUMNS].sum(axis=0)
        self._steps[:, self._end] = row.step, row.steps
        self._end += 1

    def view(self) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
        """Each row's last step and number of steps, and `Column` by rank by row. Valid until the next append."""
        rows = slice(max(self._end - self._rows, 0), self._end)
        return self._steps[0, rows], self._steps[1, rows], self._values[:, rows].transpose(0, 2, 1)
