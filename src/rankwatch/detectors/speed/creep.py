"""Finds a step time that has risen little by little, over anything from seconds to weeks."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from rankwatch.detectors.speed.shift import (
    LARGE_RATIO,
    MIN_ROWS,
    MIN_SECONDS,
    RECOVERED_SHARE,
    Shift,
    attribute,
    find_shift,
)
from rankwatch.detectors.speed.work import Measure, WorkChange, changes_between, reasons_for
from rankwatch.schema.phases import Phase
from rankwatch.state.job import Job
from rankwatch.state.quantiles import median
from rankwatch.state.step_history import POINTS, Point, Scale
from rankwatch.state.step_times import BLOCKS, StepTimes, blocks, noise_of
from rankwatch.state.window import Floats

# How many points are tried, the longest run first. The shortest ends where the next finer scale's longest does.
LENGTHS = range(POINTS, POINTS // 2 - 1, -BLOCKS)
END_POINTS = 3  # The two ends are compared by the medians of this many points, which one spike can't move.
LASTS_SECONDS = 10.0  # The load on a shared machine can climb for a few seconds.
MIN_BLOCK_SHARE = 0.1  # Each block is above the last by this share of the rise. One or two jumps are no creep.
MIN_RISING_SHARE = 0.88  # Of all pairs of points, in this share the later one is slower.
SIGMAS = 7.0  # The rise is this many times the noise of a point.
# Jobs do more in ways that no shape shows, as when an attention window widens. That slows the forward and the backward
# pass alike, and a fault seldom does. So such a rise must be larger to count.
ALIKE_FACTOR, ALIKE_RATIO = 2.0, 1.5

# The creeps of each scale, as of its newest point. A coarse scale stays the same for many ticks.
_found: WeakKeyDictionary[Scale, tuple[Point, list[Shift]]] = WeakKeyDictionary()


def find_creep(job: Job) -> Shift | None:
    """The longest steady rise that the work doesn't explain, or else one that it does, with its `reasons`."""
    now = job.step_times
    if len(now) < MIN_ROWS:
        return None
    rows = slice(-now.rows_covering(MIN_SECONDS, MIN_ROWS), None)
    explained = None
    is_whole = len(job.window.history.ranks) == job.world_size  # Otherwise it can't name the ranks that grew.
    for scale in reversed(job.window.history.scales):
        if len(scale.points) < LENGTHS[-1] or scale.points[-1].seconds < LARGE_RATIO * scale.least_seconds:
            continue
        if scale not in _found or _found[scale][0] is not scale.points[-1]:
            _found[scale] = scale.points[-1], list(_creeps(job, scale))
        for creep in _found[scale][1]:
            if not _goes_on(creep, now):
                continue
            if creep.reasons:
                explained = explained or creep
            elif (creep.everyone or is_whole) and (len(creep.grown) or _all_wait(creep, now, rows)):
                return creep
    return explained


def find_rise(job: Job) -> Shift | None:
    """A rise in step time that the work doesn't explain, be it sudden or gradual."""
    rise = find_shift(job.step_times) or find_creep(job)
    return None if rise is None or rise.reasons else rise


def _creeps(job: Job, scale: Scale) -> Iterator[Shift]:
    tolerance, points = job.step_times.tolerance, list(scale.points)
    seconds = np.array([point.seconds for point in points])
    lasts = tolerance.time_scale * np.cumsum([point.seconds * point.steps for point in reversed(points)])
    lengths = [each for each in LENGTHS if each <= len(points) and lasts[each - 1] >= LASTS_SECONDS]
    if not (lengths := [each for each in lengths if _is_steady_rise(seconds[-each:])]):
        return
    past = StepTimes(scale, job.peer_groups.indices, tolerance, job.window.history.ranks)
    for length in lengths if len(past) == len(seconds) else ():
        before, after = slice(-length, END_POINTS - length), slice(-END_POINTS, None)
        usual, risen = float(median(seconds[before])), float(median(seconds[after]))
        if risen < usual * (1 + tolerance.min_rise):
            continue
        creep = Shift(past, before, after, usual, risen, creeps=True)
        reasons = reasons_for(creep.ratio - 1, creep.phase, changes_between(past, before, after))
        if creep.phase is Phase.GENERATE:  # A model that learns to reason writes longer and longer answers.
            reasons.append(WorkChange(Measure.ROLLOUTS, *_ends(creep, Phase.GENERATE)))
        if reasons:
            yield replace(creep, reasons=tuple(reasons))
        elif (creep.ratio >= ALIKE_RATIO or not _slows_passes_alike(creep)) and (attributed := attribute(creep)):
            yield attributed


def _is_steady_rise(seconds: Floats) -> bool:
    usual, risen = (statistics.median(ends.tolist()) for ends in (seconds[:END_POINTS], seconds[-END_POINTS:]))
    if not 0 < LARGE_RATIO * usual <= risen:
        return False
    levels = [statistics.median(block.tolist()) for block in blocks(seconds)]
    slope = (risen - usual) / (len(seconds) - END_POINTS)
    return bool(
        np.diff(levels).min() >= MIN_BLOCK_SHARE * (risen - usual)
        and np.triu(seconds > seconds[:, None]).sum() >= MIN_RISING_SHARE * math.comb(len(seconds), 2)
        and risen - usual >= SIGMAS * noise_of(seconds - slope * np.arange(len(seconds)))
    )


def _ends(creep: Shift, phase: Phase) -> tuple[float, float]:
    """The ranks' mean seconds in a phase, before the rise and after it."""
    values = creep.step_times.phase(phase)
    return max(float(values[:, creep.before].mean()), 1e-9), float(values[:, creep.after].mean())


def _slows_passes_alike(creep: Shift) -> bool:
    ends = [_ends(creep, phase) for phase in (Phase.FORWARD, Phase.BACKWARD)]
    least, most = sorted(after / before - 1 for before, after in ends)
    is_most_of_it = sum(after - before for before, after in ends) >= (creep.seconds - creep.usual_seconds) / 2
    return is_most_of_it and most <= ALIKE_FACTOR * least


def _goes_on(creep: Shift, now: StepTimes) -> bool:
    """Whether the latest steps are still slow, and not just one of them. A coarse scale can be far behind."""
    recent = now.seconds[-now.rows_covering(LASTS_SECONDS, BLOCKS * MIN_ROWS) :]
    means = [float(block.mean()) for block in blocks(recent)]
    least = creep.usual_seconds + RECOVERED_SHARE * (creep.seconds - creep.usual_seconds)
    return min(means[-1], sorted(means)[-2]) >= least


def _all_wait(creep: Shift, now: StepTimes, rows: slice) -> bool:
    """Whether every rank waits longer. The history of a large job lacks most ranks, and one of those may be slow."""
    least_before = median(creep.step_times.waiting[:, creep.before].min(axis=0))
    return bool(now.waiting[:, rows].min(axis=0).mean() - least_before >= (creep.seconds - creep.usual_seconds) / 2)
