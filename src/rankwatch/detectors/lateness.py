"""Tests which ranks are late again and again, beyond what their peers' noise explains."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwatch.detectors.pace import Indices, Pace, lower_median
from rankwatch.detectors.window import Floats

BLOCKS = 4  # A window is cut into this many, and a rank must be late in each, so that no burst counts.
MIN_SECONDS = 4.0  # With fast steps, a neighbour's hiccup can last for many of them.
WELL_SECONDS = 3.0  # On time for this long, and for longer than between its late steps, a rank has recovered.
SHORT_HISTORY_ROWS = 24  # Over fewer rows, one rank can lead in all of them by chance.


@dataclass(frozen=True)
class Bar:
    """What a rank must clear to be late."""

    share: float  # Its excess, over its peers' own work.
    sigmas: float  # Its excess, over the standard error.
    evenness: float  # Its least late block, over its mean.


# To be named, and then to stay named. The gap keeps a borderline rank from opening one finding after another.
NAMED = Bar(share=0.055, sigmas=4.5, evenness=0.3)
STILL_NAMED = Bar(share=0.03, sigmas=2.0, evenness=0.0)


@dataclass(frozen=True)
class Lateness:
    late: Indices  # Into `pace.ranks`.
    rows: int  # The window in which they are most evenly late, which is the one to measure in.


def find_late(pace: Pace, named: NDArray[np.bool_]) -> Lateness | None:
    """Try windows that double in length. `named` marks the ranks that are already in a finding."""
    shortest = -(-pace.rows_covering(MIN_SECONDS, BLOCKS) // BLOCKS) * BLOCKS
    windows = [shortest << doublings for doublings in range(8) if shortest << doublings <= len(pace)]
    if not windows:
        return None
    evenness = np.full((len(windows), len(pace.ranks)), -1.0)
    for members in pace.roles.values():
        if len(members) > 1:
            own = pace.own[members]
            noise = _noise(own)
            for index, rows in enumerate(windows):
                evenness[index, members] = _test(pace, own[:, -rows:], noise, named[members])
    late = np.flatnonzero((evenness >= 0).any(axis=0))
    return Lateness(late, windows[int(evenness[:, late].sum(axis=1).argmax())]) if len(late) else None


def _noise(own: Floats) -> float:
    """The deviation of a typical rank's step. Successive differences are blind to a drift or a lasting shift."""
    rows: int = own.shape[1]
    if rows >= SHORT_HISTORY_ROWS:
        own = own - lower_median(own)  # What all ranks share is no noise between them.
    deviations = np.sqrt(np.mean(np.diff(own, axis=1) ** 2, axis=1) / 2)
    return float(lower_median(deviations)) * (1 + 4 / ((rows - 1) * (len(own) - 1)))  # Few values may agree by luck.


def _test(pace: Pace, own: Floats, noise: float, named: NDArray[np.bool_]) -> Floats:
    """Each rank's evenness, or -1 if it isn't late in this window."""
    ranks, rows = own.shape
    means = own.mean(axis=1)
    usual = float(lower_median(means))
    excess = means - usual
    # More ranks give more chances of a fluke, and a short window is far from normal.
    error = noise * np.sqrt(2 / rows) * (1 + 4 / rows) * (1 + np.log(ranks) / 20)
    result = np.full(ranks, -1.0)
    for bar, held in ((NAMED, ~named), (STILL_NAMED, named)):
        for rank in np.flatnonzero(held & (excess > max(bar.share * usual, bar.sigmas * error))):
            result[rank] = bar.evenness
    suspects = np.flatnonzero(result >= 0)
    if len(suspects):
        typical = own[means <= usual].mean(axis=0)
        well_rows = pace.rows_covering(WELL_SECONDS, BLOCKS - 1)
        for rank in suspects:
            series = own[rank] - typical
            evenness = series.reshape(BLOCKS, -1).mean(axis=1).min() / series.mean()
            passes = (named[rank] or evenness >= result[rank]) and not _has_recovered(series, well_rows)
            result[rank] = max(evenness, 0.0) if passes else -1.0
    return result


def _has_recovered(excess: Floats, well_rows: int) -> bool:
    late = np.flatnonzero(excess > excess.mean() / 2)
    since = len(excess) - 1 - late[-1]
    return bool(since >= max(well_rows, 2 * np.diff(late).max(initial=0)))
