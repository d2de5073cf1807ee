"""Tells whether the work of a step has changed, in which case a change in step time is no fault."""

import statistics
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rankwatch.base.text import amount
from rankwatch.schema.phases import Phase
from rankwatch.schema.slot import Column
from rankwatch.state.quantiles import median
from rankwatch.state.step_times import StepTimes, noise_of
from rankwatch.state.window import GROUPS, Floats

SAME_WORK = 1.03  # A measure that changes by less than this factor counts as unchanged.
# An abrupt change shows between the medians of this many rows on each side. The second is for sizes that vary.
SIDE_ROWS, SIGMAS = (8, 32), 6.0
# Larger batches explain a rise up to this many times what they would cost if all of a step grew with their square.
SIZE_ALLOWANCE = 2.0
# Logging and metrics add operations to the graph too, but no backward pass runs them. So more operations count only if
# that pass has changed by this factor, and by this share of the change in step time.
MIN_BACKWARD_CHANGE, MIN_BACKWARD_SHARE = 1.05, 0.2
# A compiled model is a few operations. If they multiply by more than this, it has fallen back to eager mode.
MAX_OPERATIONS_GROWTH = 20.0


class Measure(str, Enum):
    """What can change about the work. These are the causes of `work_changed`, the most telling first."""

    OPTIMIZERS = "optimizers"
    PARAMETERS = "parameters"
    MICRO_BATCHES = "micro_batches"
    BATCH_SIZE = "batch_size"
    SEQUENCE_LENGTH = "sequence_length"
    INPUT_SIZE = "input_size"
    OPERATIONS = "operations"
    ROLLOUTS = "rollouts"


_COLUMNS = {
    Measure.OPTIMIZERS: GROUPS,
    Measure.PARAMETERS: Column.TRAINABLE_PARAMETERS,
    Measure.MICRO_BATCHES: Column.BACKWARD_PASSES,
    Measure.INPUT_SIZE: Column.INPUT_ELEMENTS,
    Measure.OPERATIONS: Column.GRAPH_OPERATIONS,
}
_SIZES = (Measure.BATCH_SIZE, Measure.SEQUENCE_LENGTH, Measure.INPUT_SIZE)
_COUNTED = {
    Measure.OPTIMIZERS: "the optimizers' parameter groups",
    Measure.PARAMETERS: "a rank's trainable parameters",
    Measure.MICRO_BATCHES: "the backward passes in a step",
}
_SIZED = {
    Measure.BATCH_SIZE: "batches",
    Measure.SEQUENCE_LENGTH: "sequences",
    Measure.INPUT_SIZE: "the model's inputs",
    Measure.OPERATIONS: "the model's operations",
    Measure.ROLLOUTS: "rollouts",
}


@dataclass(frozen=True)
class WorkChange:
    measure: Measure
    before: float
    after: float

    @property
    def ratio(self) -> float:
        return self.after / self.before

    def __str__(self) -> str:
        if self.measure in _COUNTED:
            return f"{_COUNTED[self.measure]} went from {amount(self.before)} to {amount(self.after)}"
        return f"{_SIZED[self.measure]} {'grew' if self.ratio > 1 else 'shrank'} by {abs(self.ratio - 1):.0%}"


def changes_between(step_times: StepTimes, before: slice, after: slice) -> list[WorkChange]:
    """How the work differs between two runs of rows."""
    changes = []
    for measure, series in _varying(step_times):
        if measure is Measure.INPUT_SIZE and _follows_batches(step_times, before, after):
            continue
        # The mean shows work that is done in some steps only. The median shows what a typical step has.
        earlier, later = series[before].tolist(), series[after].tolist()
        pairs = [(middle(earlier), middle(later)) for middle in (statistics.fmean, statistics.median)]
        known = [WorkChange(measure, *pair) for pair in pairs if min(pair) > 0]
        change = max(known, key=lambda each: _factor(each.ratio), default=None)
        if change and _factor(change.ratio) > SAME_WORK and _is_work(step_times, change, before, after):
            changes.append(change)
    return changes


def reasons_for(rise: float, phase: Phase, changes: list[WorkChange]) -> list[WorkChange]:
    """The changes that can explain a rise in step time. `rise` is a share of the step, and is mostly in `phase`."""
    return [
        change
        for change in changes
        if change.ratio > 1
        and (
            rise <= SIZE_ALLOWANCE * (change.ratio**2 - 1)
            if change.measure in _SIZES
            else phase is not Phase.DATA or change.measure is Measure.MICRO_BATCHES
        )
    ]


@lru_cache(maxsize=1)  # Several detectors ask in each tick.
def last_change(step_times: StepTimes) -> int:
    """The row with which the work last changed abruptly, or 0. The baseline starts there."""
    latest = 0
    for measure, series in _varying(step_times):
        for side in SIDE_ROWS:
            if at := _last_jump(series, side, is_sampled=measure is Measure.INPUT_SIZE):
                before, after = slice(at - side, at), slice(at, at + side)
                change = WorkChange(measure, float(series[before].mean()), float(series[after].mean()))
                latest = max(latest, at if _is_work(step_times, change, before, after) else 0)
                break
    return latest


def levels(step_times: StepTimes, rows: slice) -> dict[str, float]:
    """The mean of each measure over these rows."""
    return {measure.value: float(series[rows].mean()) for measure, series in _series(step_times)}


@lru_cache(maxsize=1)
def _series(step_times: StepTimes) -> list[tuple[Measure, Floats]]:
    """Each measure that is known, with its mean over the ranks in each row."""
    if not len(step_times):
        return []
    columns = {measure: step_times.column(index) for measure, index in _COLUMNS.items()}
    columns |= {Measure.BATCH_SIZE: step_times.work, Measure.SEQUENCE_LENGTH: step_times.column(Column.SAMPLES)}
    means = {measure: values.sum(axis=0, dtype=np.float64) / len(values) for measure, values in columns.items()}
    # Sequences can grow while the tokens in a batch stay the same, and attention then costs more.
    samples = means[Measure.SEQUENCE_LENGTH]
    means[Measure.SEQUENCE_LENGTH] = means[Measure.BATCH_SIZE] / np.where(samples > 0, samples, np.inf)
    return [(measure, means[measure]) for measure in Measure if measure in means and means[measure].max() > 0]


def _varying(step_times: StepTimes) -> list[tuple[Measure, Floats]]:
    return [(measure, series) for measure, series in _series(step_times) if series.max() > SAME_WORK * series.min()]


def _follows_batches(step_times: StepTimes, before: slice, after: slice) -> bool:
    """Whether the batches vary so much that occasional readings of the model's input would differ by chance."""
    means = dict(_series(step_times))
    if (batches := means.get(Measure.BATCH_SIZE)) is None:
        return False
    earlier, later = (means[Measure.INPUT_SIZE][rows].mean() for rows in (before, after))
    return bool(abs(later - earlier) * batches[before].mean() < earlier * batches[before].std())


def _last_jump(series: Floats, side: int, *, is_sampled: bool) -> int:
    """The last row at which the series moves to another level, by more than its noise explains, or 0."""
    if len(series) < 2 * side:
        return 0
    medians = np.sort(sliding_window_view(series, side), axis=1)[:, side // 2 - 1 : side // 2 + 1].mean(axis=1)
    before, after = medians[:-side], medians[side:]
    low, jump = np.minimum(before, after), np.abs(after - before)
    least = np.maximum((SAME_WORK - 1) * low, SIGMAS * noise_of(series) * np.sqrt(2 / side))
    if is_sampled:  # With short steps, one reading stands for several rows, and their median is no steadier.
        least = np.maximum(least, SIGMAS * median(np.abs(series[side:] - series[:-side])))
    if not len(found := np.flatnonzero((jump > least) & (low > 0))):
        return 0
    # Medians differ for several rows around the jump. Means differ most at the jump itself.
    near = found[found >= found[-1] - side]
    means = sliding_window_view(series, side).mean(axis=1)
    return int(near[np.abs(means[near + side] - means[near]).argmax()]) + side


def _is_work(step_times: StepTimes, change: WorkChange, before: slice, after: slice) -> bool:
    """Whether a change in a measure is a change in the work, and not a loss scaler's overflows or added logging."""
    if change.measure is Measure.MICRO_BATCHES and change.ratio < 1:
        # While a loss scaler finds its scale, some steps have extra passes. Those without a skipped update stay alike.
        passes = dict(_series(step_times))[Measure.MICRO_BATCHES]
        return bool(passes[before].min() > SAME_WORK * passes[after].min())
    if change.measure is not Measure.OPERATIONS:
        return True
    backward = step_times.phase(Phase.BACKWARD)
    earlier, later = (float(median(backward[:, rows].mean(axis=0))) for rows in (before, after))
    step_change = median(step_times.seconds[after]) - median(step_times.seconds[before])
    if abs(later - earlier) < MIN_BACKWARD_SHARE * abs(step_change):
        return False
    if change.ratio < 1:
        return earlier > MIN_BACKWARD_CHANGE * later
    return later > MIN_BACKWARD_CHANGE * earlier and change.ratio <= MAX_OPERATIONS_GROWTH


def _factor(ratio: float) -> float:
    return max(ratio, 1 / ratio)
