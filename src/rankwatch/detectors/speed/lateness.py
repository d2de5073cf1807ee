"""Finds ranks whose own work repeatedly takes longer than their peers', by more than noise explains."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwatch.state.quantiles import median
from rankwatch.state.step_times import BLOCKS, Indices, StepTimes, lower_median
from rankwatch.state.window import Floats

MIN_SECONDS = 4.0  # The shortest window. With fast steps, a brief disturbance on the node can span many steps.
# A rank has recovered once it is mostly on time for this long and for this many periods. A period is the usual distance
# between its late steps.
RECOVERY_SECONDS, RECOVERY_PERIODS = 3.0, 3
# Lateness that is rarer than once in this many rows is a pause, such as an evaluation or a checkpoint that no hook saw.
MAX_PERIOD_ROWS = 20
BRIEF_ROWS = 128  # The rows in `MIN_SECONDS` at the shortest that a live job has, about 30 ms each.
JITTER_MEDIANS = 2.4  # With normal noise, 90% of step-to-step changes are under this many times their median.
# With fewer rows and fewer ranks than these, one rank can be slowest in every row by chance.
SHORT_HISTORY_ROWS, MANY_RANKS = 24, 8


@dataclass(frozen=True)
class Thresholds:
    """The thresholds that a rank must exceed to count as late."""

    share: float  # Its extra time, as a share of its peers' own work.
    sigmas: float  # Its extra time, in standard errors.
    evenness: float  # Its extra time in its least late block, as a share of its mean extra time.


# The thresholds to enter a finding, and the lower ones to stay in it. The gap keeps a borderline rank from opening one
# finding after another.
TO_OPEN = Thresholds(share=0.055, sigmas=4.5, evenness=0.3)
TO_STAY_OPEN = Thresholds(share=0.03, sigmas=1.0, evenness=0.0)


@dataclass(frozen=True)
class Lateness:
    late: Indices  # Indices into `step_times.ranks`.
    rows: int  # The length of the window in which they are most evenly late. Their cost is measured over it.
    evenness: float


def find_late(step_times: StepTimes, named: NDArray[np.bool_]) -> Lateness | None:
    """Find the late ranks, trying windows that double in length. `named` marks ranks that are already in a finding."""
    shortest = -(-step_times.rows_covering(MIN_SECONDS, BLOCKS) // BLOCKS) * BLOCKS
    windows = [shortest << doublings for doublings in range(8) if shortest << doublings <= len(step_times)]
    if not windows:
        return None
    evenness = np.full((len(windows), len(step_times.ranks)), -1.0)
    for members in step_times.roles.values():
        if len(members) > 1:
            own = step_times.own if len(members) == len(step_times.ranks) else step_times.own[members]
            evenness[:, members] = _evenness_if_late(step_times, own, windows, named[members])
    late = np.flatnonzero((evenness >= 0).any(axis=0))
    if not len(late):
        return None
    scores = evenness[:, late].mean(axis=1)
    return Lateness(late, windows[int(scores.argmax())], float(scores.max()))


def is_still_late(step_times: StepTimes, named: NDArray[np.bool_], excess_seconds: float, since_step: int) -> bool:
    """Whether a rank in an open finding still has a third of the extra time that it was found with.

    `find_late` compares means, so one long step of a peer can hide a straggler that hasn't recovered. This compares
    step by step, and a step in which the peers were slower subtracts at most a third of the extra time.
    """
    min_recovery_rows = step_times.rows_covering(RECOVERY_SECONDS, BLOCKS - 1)
    # A restarted job counts from 1 again.
    since = int(np.count_nonzero(step_times.step >= since_step)) or len(step_times)
    rows = min(since, max(2 * min_recovery_rows, RECOVERY_PERIODS * MAX_PERIOD_ROWS))
    if rows < BLOCKS or excess_seconds <= 0:
        return False
    for members in step_times.roles.values():
        if named[members].all() or not named[members].any():
            continue
        usual = lower_median(step_times.own[members[~named[members]], -rows:])
        least = max(excess_seconds / 3, TO_STAY_OPEN.share * float(median(usual)))
        for own in step_times.own[members[named[members]], -rows:]:
            series = np.maximum(own - usual, -excess_seconds / 3)
            if series.mean() <= least or not _recurs(series, min_recovery_rows):
                continue
            if series[-_recovery_rows(_without_spikes(series), min_recovery_rows) :].mean() > least:
                return True
    return False


def _noise(own: Floats) -> float:
    """The standard deviation of a typical rank's step. Uses successive differences, which ignore drifts and shifts."""
    rows: int = own.shape[1]
    if rows >= SHORT_HISTORY_ROWS or len(own) >= MANY_RANKS:
        own = own - lower_median(own)  # Remove the variation that all ranks share.
    deviations = np.sqrt(np.mean(np.diff(own, axis=1) ** 2, axis=1) / 2)
    # Inflate an estimate from few values.
    return float(lower_median(deviations)) * (1 + 4 / ((rows - 1) * (len(own) - 1)))


def _evenness_if_late(step_times: StepTimes, own: Floats, windows: list[int], named: NDArray[np.bool_]) -> Floats:
    """Each rank's evenness in each window, or -1 where it isn't late."""
    means = np.stack([own[:, -rows:].sum(axis=1) / rows for rows in windows], axis=1)
    usual = lower_median(means)
    shares = np.where(named, TO_STAY_OPEN.share, TO_OPEN.share)[:, None]
    result = np.full((len(windows), len(own)), -1.0)
    suspects = np.argwhere(means - usual > shares * usual)
    if not len(suspects):
        return result
    # More ranks give more chances of a fluke.
    noise = _noise(own) * (1 + np.log(len(own)) / 20)
    min_recovery_rows = step_times.rows_covering(RECOVERY_SECONDS, BLOCKS - 1)
    typical = {
        index: own[means[:, index] <= usual[index], -windows[index] :].mean(axis=0) for index in set(suspects[:, 1])
    }
    for rank, index in suspects:
        thresholds, rows = TO_STAY_OPEN if named[rank] else TO_OPEN, windows[index]
        series = own[rank, -rows:] - typical[index]
        levels = np.sort(series.reshape(BLOCKS, -1).mean(axis=1))
        evenness = max(float(levels[0] / levels.mean()), 0.0)
        # The worst block is left out, or one spike would lift a slightly slow rank over the bar.
        excess = levels[:-1].mean() - (usual[index] - typical[index].mean())
        error = noise * np.sqrt(2 / rows) * (1 + 4 / rows)  # A short window is far from normal.
        # In a short history one spike would inflate the noise, and wrongly clear a rank that is in a finding.
        if named[rank] and len(step_times) < 2 * SHORT_HISTORY_ROWS:
            error = 0.0
        least = thresholds.share * usual[index]
        if step_times.tolerance.min_brief_excess and not named[rank] and rows < BRIEF_ROWS:
            # A rank that is late every few steps makes the job's steps jitter, but not its peers' own work.
            jitter = JITTER_MEDIANS * median(np.abs(np.diff(typical[index])))
            least = max(least, min(step_times.tolerance.min_brief_excess * usual[index], jitter))
        if (
            excess > max(least, thresholds.sigmas * error)
            and evenness >= thresholds.evenness
            and _recurs(series, min_recovery_rows)
        ):
            result[index, rank] = evenness
    return result


def _recurs(excess: Floats, min_recovery_rows: int) -> bool:
    """Whether the rank is late in many rows, not just a few, and has also been late recently."""
    ordered, rare = np.sort(excess), len(excess) // MAX_PERIOD_ROWS
    if ordered[rare : len(excess) - rare].mean() < excess.mean() / 4:  # Nearly all of it is in a few rows.
        return False
    excess = _without_spikes(excess)
    return bool(excess[-_recovery_rows(excess, min_recovery_rows) :].mean() > excess.mean() / 3)


def _without_spikes(excess: Floats) -> Floats:
    """Clip the spikes, the rank's own and its peers', since they say nothing about recovery."""
    return np.clip(excess, 0, np.sort(excess)[-1 - len(excess) // MAX_PERIOD_ROWS])


def _recovery_rows(excess: Floats, min_recovery_rows: int) -> int:
    """How many rows the rank must be on time to have recovered. One that is late only every few steps needs more."""
    period = float((excess**2).mean()) / float(excess.mean()) ** 2
    return max(min_recovery_rows, round(RECOVERY_PERIODS * period))
