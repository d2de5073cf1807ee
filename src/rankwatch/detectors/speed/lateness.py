"""Tests which ranks are late again and again, beyond what their peers' noise explains."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwatch.state.step_times import BLOCKS, Indices, StepTimes, lower_median
from rankwatch.state.window import Floats

MIN_SECONDS = 4.0  # With fast steps, a neighbour's hiccup can last for many of them.
WELL_SECONDS, WELL_PERIODS = 3.0, 3  # Mostly on time for both, a rank has recovered. A period is between late steps.
MAX_PERIOD_ROWS = 20  # Rarer than this, it is a pause, such as an evaluation or a save that no hook could see.
BRIEF_ROWS = 128  # `MIN_SECONDS` of the shortest rows that a live job has, which are some 30 ms.
JITTER_MEDIANS = 2.4  # With normal noise, nine in ten changes between steps are under so many times their median.
SHORT_HISTORY_ROWS, MANY_RANKS = 24, 8  # With fewer of both, one rank can lead in all of them by chance.


@dataclass(frozen=True)
class Bar:
    """What a rank must clear to be late."""

    share: float  # Its excess, over its peers' own work.
    sigmas: float  # Its excess, over the standard error.
    evenness: float  # Its least late block, over its mean.


# To be named, and then to stay named. The gap keeps a borderline rank from opening one finding after another.
NAMED = Bar(share=0.055, sigmas=4.5, evenness=0.3)
STILL_NAMED = Bar(share=0.03, sigmas=1.0, evenness=0.0)


@dataclass(frozen=True)
class Lateness:
    late: Indices  # Into `step_times.ranks`.
    rows: int  # The window in which they are most evenly late, which is the one to measure in.
    evenness: float


def find_late(step_times: StepTimes, named: NDArray[np.bool_]) -> Lateness | None:
    """Try windows that double in length. `named` marks the ranks that are already in a finding."""
    shortest = -(-step_times.rows_covering(MIN_SECONDS, BLOCKS) // BLOCKS) * BLOCKS
    windows = [shortest << doublings for doublings in range(8) if shortest << doublings <= len(step_times)]
    if not windows:
        return None
    evenness = np.full((len(windows), len(step_times.ranks)), -1.0)
    for members in step_times.roles.values():
        if len(members) > 1:
            own = step_times.own if len(members) == len(step_times.ranks) else step_times.own[members]
            evenness[:, members] = _test(step_times, own, windows, named[members])
    late = np.flatnonzero((evenness >= 0).any(axis=0))
    if not len(late):
        return None
    scores = evenness[:, late].mean(axis=1)
    return Lateness(late, windows[int(scores.argmax())], float(scores.max()))


def is_still_late(step_times: StepTimes, named: NDArray[np.bool_], excess_seconds: float, since_step: int) -> bool:
    """Whether a named rank keeps a third of the excess that it was found with.

    `find_late` compares means, so one long step of a peer can hide a straggler from it. That is no recovery. Here ranks
    are compared step by step, and one in which the peers were slower takes back at most a third of the excess.
    """
    well_rows = step_times.rows_covering(WELL_SECONDS, BLOCKS - 1)
    # A restarted job counts from 1 again.
    since = int(np.count_nonzero(step_times.step >= since_step)) or len(step_times)
    rows = min(since, max(2 * well_rows, WELL_PERIODS * MAX_PERIOD_ROWS))
    if rows < BLOCKS or excess_seconds <= 0:
        return False
    for members in step_times.roles.values():
        if named[members].all() or not named[members].any():
            continue
        usual = lower_median(step_times.own[members[~named[members]], -rows:])
        least = max(excess_seconds / 3, STILL_NAMED.share * float(np.median(usual)))
        for own in step_times.own[members[named[members]], -rows:]:
            series = np.maximum(own - usual, -excess_seconds / 3)
            if series.mean() <= least or not _recurs(series, well_rows):
                continue
            if series[-_recovery_rows(_without_spikes(series), well_rows) :].mean() > least:
                return True
    return False


def _noise(own: Floats) -> float:
    """The deviation of a typical rank's step. Successive differences are blind to a drift or a lasting shift."""
    rows: int = own.shape[1]
    if rows >= SHORT_HISTORY_ROWS or len(own) >= MANY_RANKS:
        own = own - lower_median(own)  # What all ranks share is no noise between them.
    deviations = np.sqrt(np.mean(np.diff(own, axis=1) ** 2, axis=1) / 2)
    return float(lower_median(deviations)) * (1 + 4 / ((rows - 1) * (len(own) - 1)))  # Few values may agree by luck.


def _test(step_times: StepTimes, own: Floats, windows: list[int], named: NDArray[np.bool_]) -> Floats:
    """Each rank's evenness in each window, or -1 where it isn't late."""
    means = np.stack([own[:, -rows:].sum(axis=1) / rows for rows in windows], axis=1)
    usual = lower_median(means)
    shares = np.where(named, STILL_NAMED.share, NAMED.share)[:, None]
    result = np.full((len(windows), len(own)), -1.0)
    suspects = np.argwhere(means - usual > shares * usual)
    if not len(suspects):
        return result
    # More ranks give more chances of a fluke.
    noise = _noise(own) * (1 + np.log(len(own)) / 20)
    well_rows = step_times.rows_covering(WELL_SECONDS, BLOCKS - 1)
    typical = {
        index: own[means[:, index] <= usual[index], -windows[index] :].mean(axis=0) for index in set(suspects[:, 1])
    }
    for rank, index in suspects:
        bar, rows = STILL_NAMED if named[rank] else NAMED, windows[index]
        series = own[rank, -rows:] - typical[index]
        levels = np.sort(series.reshape(BLOCKS, -1).mean(axis=1))
        evenness = max(float(levels[0] / levels.mean()), 0.0)
        # The worst block is left out, or one spike would lift a slightly slow rank over the bar.
        excess = levels[:-1].mean() - (usual[index] - typical[index].mean())
        error = noise * np.sqrt(2 / rows) * (1 + 4 / rows)  # A short window is far from normal.
        # One spike would pass for the noise, and clear it.
        if named[rank] and len(step_times) < 2 * SHORT_HISTORY_ROWS:
            error = 0.0
        least = bar.share * usual[index]
        if step_times.tolerance.min_brief_excess and not named[rank] and rows < BRIEF_ROWS:
            # A rank that is late every few steps makes the job's steps jitter, but not its peers' own work.
            jitter = JITTER_MEDIANS * np.median(np.abs(np.diff(typical[index])))
            least = max(least, min(step_times.tolerance.min_brief_excess * usual[index], jitter))
        if excess > max(least, bar.sigmas * error) and evenness >= bar.evenness and _recurs(series, well_rows):
            result[index, rank] = evenness
    return result


def _recurs(excess: Floats, well_rows: int) -> bool:
    """Whether the rank is late often, and still."""
    ordered, rare = np.sort(excess), len(excess) // MAX_PERIOD_ROWS
    if ordered[rare : len(excess) - rare].mean() < excess.mean() / 4:  # Nearly all of it is in a few rows.
        return False
    excess = _without_spikes(excess)
    return bool(excess[-_recovery_rows(excess, well_rows) :].mean() > excess.mean() / 3)


def _without_spikes(excess: Floats) -> Floats:
    """A spike, the rank's own or a peer's, says nothing of recovery."""
    return np.clip(excess, 0, np.sort(excess)[-1 - len(excess) // MAX_PERIOD_ROWS])


def _recovery_rows(excess: Floats, well_rows: int) -> int:
    """For how many rows the rank must be on time. One that is late only every few steps needs more."""
    period = float((excess**2).mean()) / float(excess.mean()) ** 2
    return max(well_rows, round(WELL_PERIODS * period))
