"""The window's steps as arrays of rank by row, and the statistics that the speed detectors share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rankwatch.schema.finding import Severity
from rankwatch.schema.phases import WAITING_PHASES, Phase
from rankwatch.schema.slot import Column
from rankwatch.state.quantiles import quantile
from rankwatch.state.step_history import Scale
from rankwatch.state.window import OWN, Floats, Window, column

WARNING_RATIO = 1.05  # Healthy GPUs differ by a few percent, so a smaller loss is no warning.
BLOCKS = 4  # A window is cut into this many blocks. A fault must show in each, so that a short burst doesn't count.

Indices = NDArray[np.intp]


def lower_median(values: Floats) -> Floats:
    """The lower median along the first axis. With half the ranks slow, it is still a healthy rank's value."""
    middle = (len(values) - 1) // 2
    result: Floats = np.partition(values, middle, axis=0)[middle]
    return result


def blocks(series: Floats) -> list[Floats]:
    """Cut a series into `BLOCKS` parts along its last axis."""
    rows = series.shape[-1]
    return [series[..., rows * block // BLOCKS : rows * (block + 1) // BLOCKS] for block in range(BLOCKS)]


def noise_of(series: Floats) -> float:
    """The standard deviation of one value, from successive differences with the spikes clipped."""
    jumps = np.abs(np.diff(series))
    return float(np.sqrt(np.mean(np.minimum(jumps, quantile(jumps, 0.9)) ** 2) / 2))


def severity_of(ratio: float) -> Severity:
    return Severity.WARNING if ratio >= WARNING_RATIO else Severity.INFO


@dataclass(frozen=True)
class Tolerance:
    """Extra allowance for noise, for steps that are read from a table. A live job uses the defaults."""

    time_scale: float = 1.0  # How much a second of training counts towards the time that a fault must last.
    min_rise: float = 0.0  # A share of the step. A smaller rise in step time is no finding.
    min_brief_excess: float = 0.0  # A share of its peers' work. A rank that is late by less must be so for long.


LIVE = Tolerance()


class StepTimes:
    """The window without gaps. It drops ranks that lack half the rows, and then rows that any other rank lacks."""

    def __init__(
        self,
        window: Window | Scale,
        peers: dict[str, Indices],
        tolerance: Tolerance = LIVE,
        kept: Indices | None = None,
    ) -> None:
        """For a scale of the history, each of whose points is then a row, `kept` has the ranks that it holds."""
        self.tolerance = tolerance
        step, steps, values = window.view()
        self.ranks = np.arange(values.shape[1] if len(step) else 0)  # The rank of each index on the first axis.
        usable = ~np.isnan(values[OWN].sum(axis=0))
        if not usable.all():
            known = ~np.isnan(values[OWN])
            self.ranks = np.flatnonzero(2 * known.sum(axis=1) > len(step))
            usable = known[self.ranks].all(axis=0) & bool(len(self.ranks))
        self._indices, self.ranks = self.ranks, self.ranks if kept is None else kept[self.ranks]
        whole = kept is None and len(self.ranks) == values.shape[1]
        roles = peers if whole else {role: np.flatnonzero(np.isin(self.ranks, own)) for role, own in peers.items()}
        self.roles: dict[str, Indices] = {role: members for role, members in roles.items() if len(members)}
        self.step, self.steps = step[usable], steps[usable]  # Each row's last step, and how many it stands for.
        self._values, self._usable = values, usable
        self._columns: dict[int, Floats] = {}

    def __len__(self) -> int:
        return len(self.step)

    def column(self, index: int) -> Floats:
        if index not in self._columns:
            values = self._values[index]
            values = values if len(self.ranks) == len(values) else values[self._indices]
            self._columns[index] = values if len(self) == len(self._usable) else values.compress(self._usable, axis=1)
        return self._columns[index]

    def phase(self, phase: Phase) -> Floats:
        return self.column(column(phase))

    @property
    def own(self) -> Floats:
        """Seconds of each rank's own work, without waiting.

        Step times can't show a slow rank, since collectives make them equal on all ranks.
        """
        return self.column(OWN)

    @cached_property
    def waiting(self) -> Floats:
        """Seconds in which each rank may be waiting for others."""
        result: Floats = np.nansum([self.phase(phase) for phase in WAITING_PHASES], axis=0)
        return result

    @cached_property
    def work(self) -> Floats:
        """The size of each batch, in the finest unit that is known."""
        sizes = (np.nan_to_num(self.column(index)) for index in (Column.ELEMENTS, Column.TOKENS, Column.SAMPLES))
        return next((size for size in sizes if size.any()), np.zeros_like(self.own))

    @cached_property
    def seconds(self) -> Floats:
        """The job's step time in each row, as the mean over ranks."""
        result: Floats = self.column(Column.SECONDS).sum(axis=0) / max(len(self.ranks), 1)
        return result

    @cached_property
    def counted_seconds(self) -> Floats:
        """How much each row counts towards the time that a fault must last."""
        result: Floats = self.seconds * self.steps * self.tolerance.time_scale
        return result

    @cached_property
    def _covered(self) -> Floats:
        result: Floats = self.counted_seconds[::-1].cumsum()
        return result

    def rows_covering(self, seconds: float, least: int) -> int:
        """How many of the last rows cover `seconds` of training, and at least `least`.

        The result is above `len(self)` if the window is too short.
        """
        return max(int(self._covered.searchsorted(seconds)) + 1, least)

    def onset(self, scores: Floats) -> int:
        """The step at which a fault began, given a score for each row that is positive with it and negative without.

        This is the step from which the scores have the largest sum.
        """
        return int(self.step[::-1][np.cumsum(scores[::-1]).argmax()])

    def ratio(self, lost_seconds: float, rows: int) -> float:
        """The step time divided by what it would be if each of the last `rows` rows were `lost_seconds` shorter."""
        seconds = float(self.seconds[-rows:].mean())
        return round(seconds / max(seconds - max(lost_seconds, 0.0), 0.01 * seconds, 1e-9), 3)
