"""The steps on which speed may be judged, as arrays of rank by step."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rankwatch.detectors.window import Floats, Window
from rankwatch.schema.phases import OWN_PHASES, STEP_PHASES, Phase
from rankwatch.schema.slot import Column

WARNING_RATIO = 1.05  # Healthy GPUs differ by a few percent, so a smaller loss is no warning.
PAUSE_SHARE = 0.02  # A step with more evaluation or checkpointing than this says nothing of speed.
ROUTINE_SHARE = 0.9  # Unless nearly every step has it, as with rollouts or a teacher model.

Indices = NDArray[np.intp]


def column(phase: Phase) -> int:
    return Column.PHASES + STEP_PHASES.index(phase)


def lower_median(values: Floats) -> Floats:
    """Along the first axis. With half the ranks slow, as with one of two, it is still a healthy one's value."""
    middle = (len(values) - 1) // 2
    result: Floats = np.partition(values, middle, axis=0)[middle]
    return result


class Pace:
    """Leaves out the first step, steps with a pause in them, and ranks that are mostly unknown."""

    def __init__(self, window: Window, peers: dict[str, list[int]]) -> None:
        step, steps, values = window.view()
        known = ~np.isnan(values[Column.SECONDS] + values[column(Phase.OTHER)])
        self.ranks = np.flatnonzero(2 * known.sum(axis=1) > len(step))  # The rank of each index on the first axis.
        usable = known[self.ranks].all(axis=0) & (step > 1) & bool(len(self.ranks))
        pause = values[column(Phase.EVAL)] + values[column(Phase.CHECKPOINT)]
        paused = (pause > PAUSE_SHARE * values[Column.SECONDS]).any(axis=0)
        if paused.sum() < ROUTINE_SHARE * len(step):
            usable &= ~paused
        roles = {role: np.flatnonzero(np.isin(self.ranks, members)) for role, members in peers.items()}
        self.roles: dict[str, Indices] = {role: members for role, members in roles.items() if len(members)}
        self.step, self.steps = step[usable], steps[usable]  # Each row's last step, and how many it stands for.
        self._values, self._usable = values, usable
        self._columns: dict[int, Floats] = {}

    def __len__(self) -> int:
        return len(self.step)

    def column(self, index: int) -> Floats:
        if index not in self._columns:
            values = self._values[index]
            values = values if len(self.ranks) == len(values) else values[self.ranks]
            self._columns[index] = values if len(self) == len(self._usable) else values.compress(self._usable, axis=1)
        return self._columns[index]

    def phase(self, phase: Phase) -> Floats:
        return self.column(column(phase))

    @cached_property
    def own(self) -> Floats:
        """Seconds of a rank's own work, which is what tells ranks apart: collectives make their steps equal."""
        result: Floats = np.sum([self.phase(phase) for phase in OWN_PHASES], axis=0)
        return result

    @cached_property
    def seconds(self) -> Floats:
        """Of the job's step, by row."""
        result: Floats = self.column(Column.SECONDS).sum(axis=0) / max(len(self.ranks), 1)
        return result

    def rows_covering(self, seconds: float, least: int) -> int:
        """How many of the last rows it takes to cover that much training. More than there are, if they don't."""
        covered = np.cumsum((self.seconds * self.steps)[::-1])
        return max(int(np.searchsorted(covered, seconds)) + 1, least)

    def ratio(self, lost_seconds: float, rows: int) -> float:
        """Step time over what it would be without a loss of so much in each of the last rows."""
        seconds = float(self.seconds[-rows:].mean())
        return round(seconds / max(seconds - max(lost_seconds, 0.0), 0.01 * seconds, 1e-9), 3)
