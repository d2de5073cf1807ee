"""Finds a clear, lasting rise in step time against the job's own past, and whose work rose with it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rankwatch.detectors.words import cost
from rankwatch.schema.finding import Finding
from rankwatch.schema.phases import Phase
from rankwatch.state.step_times import Indices, StepTimes, blocks, lower_median, severity_of
from rankwatch.state.window import Floats

MIN_ROWS, MIN_SECONDS = 8, 5.0  # On each side of the rise.
# A shared machine wanders by a tenth for some seconds, so a small rise must last.
SMALL_RATIO, LARGE_RATIO, SMALL_LASTS_SECONDS = 1.10, 1.25, 30.0
ABRUPT_SHARE = 0.75  # Of the rise, between the halves next to it. A steady drift has half of it there.
SIGMAS = 7.0  # The split is the best of hundreds, and is looked for anew in every tick.
SAME_WORK = 1.03
RECOVERED_SHARE = 1 / 3  # Of the rise, which may remain.


@dataclass(frozen=True)
class Shift:
    before: slice
    after: slice
    usual_seconds: float
    seconds: float
    grown: Indices  # Into `step_times.ranks`: those whose own work rose. None of them, if only waiting did.
    everyone: bool

    def growth(self, values: Floats) -> Floats:
        result: Floats = np.median(values[:, self.after], axis=1) - np.median(values[:, self.before], axis=1)
        return result

    def excess(self, values: Floats) -> float:
        return float(self.growth(values[self.grown]).mean())

    @property
    def ratio(self) -> float:
        return round(self.seconds / self.usual_seconds, 3)

    @property
    def evidence(self) -> dict[str, Any]:
        return {"usual_seconds": self.usual_seconds, "risen_seconds": self.seconds}


def find_shift(step_times: StepTimes) -> Shift | None:
    seconds = step_times.seconds
    least = step_times.rows_covering(MIN_SECONDS, MIN_ROWS)
    if (
        len(step_times) < least + MIN_ROWS
        or lower_median(seconds[-least:]) < SMALL_RATIO * np.sort(seconds)[MIN_ROWS // 2]
    ):
        return None
    at = _change_point(seconds)
    before, after = slice(max(at - max(len(step_times) - at, 2 * least), 0), at), slice(at, len(step_times))
    earlier, later = seconds[before], seconds[after]
    if len(later) < least or len(earlier) < MIN_ROWS or step_times.counted_seconds[:at].sum() < MIN_SECONDS / 2:
        return None
    usual = float(max(np.median(earlier), np.median(seconds[:at])))
    rise = float(np.median(later)) - usual
    lasting = len(later) >= min(
        step_times.rows_covering(SMALL_LASTS_SECONDS, 2 * MIN_ROWS), max(len(step_times) // 2, 128)
    )
    if (
        usual <= 0
        or rise < usual * ((SMALL_RATIO if lasting else LARGE_RATIO) - 1)
        or rise < usual * step_times.tolerance.min_rise
        or rise < SIGMAS * _noise(seconds) * np.sqrt(1 / len(earlier) + 1 / len(later))
        or np.quantile(later, 0.25) <= np.quantile(earlier, 0.75)
        or min(np.median(block) for block in [*blocks(later), later[-MIN_ROWS:]]) < usual + rise / 2
        or np.median(later[: len(later) // 2]) - np.median(earlier[len(earlier) // 2 :]) < ABRUPT_SHARE * rise
        or step_times.work[:, after].mean() > SAME_WORK * step_times.work[:, before].mean()
    ):
        return None
    return _attribute(step_times, Shift(before, after, usual, usual + rise, np.zeros(0, np.intp), everyone=True))


def still_slow(step_times: StepTimes, finding: Finding) -> list[Finding]:
    """A finding of a shift, for as long as steps stay slow. The past that it rests on may have left the window."""
    usual, risen = finding.evidence["usual_seconds"], finding.evidence["risen_seconds"]
    if len(step_times) < MIN_ROWS:
        return [finding]
    recent = step_times.seconds[-step_times.rows_covering(MIN_SECONDS, MIN_ROWS) :]
    seconds = float(np.median(recent))
    if seconds < usual + RECOVERED_SHARE * (risen - usual):
        return []
    if seconds <= risen:  # On its way to recovery, it keeps the figures of what it was.
        return [finding]
    ratio = round(seconds / usual, 3)
    details = tuple(cost(seconds, ratio) if row[0] == "cost" else row for row in finding.details)
    return [replace(finding, slowdown_ratio=ratio, severity=severity_of(ratio), details=details)]


def _noise(seconds: Floats) -> float:
    """A step's deviation, from successive differences with the spikes clipped."""
    jumps = np.abs(np.diff(seconds))
    return float(np.sqrt(np.mean(np.minimum(jumps, np.quantile(jumps, 0.9)) ** 2) / 2))


def _change_point(seconds: Floats) -> int:
    """The split with the largest standardised rise in the mean, once spikes are clipped."""
    clipped = np.clip(seconds, *np.quantile(seconds, [0.02, 0.98])).astype(np.float64)
    rows = np.arange(1, len(seconds))
    shortfall = np.cumsum(clipped.mean() - clipped)[:-1]
    return int(np.argmax(shortfall / np.sqrt(rows * (len(seconds) - rows)))) + 1


def _attribute(step_times: StepTimes, shift: Shift) -> Shift | None:
    rise = shift.seconds - shift.usual_seconds
    growth = shift.growth(step_times.own)
    # In a pipeline a rank works for only part of the step, so its share of a common rise is smaller.
    share = np.maximum(np.median(step_times.own[:, shift.before], axis=1) / shift.usual_seconds, 0.5)
    grown = growth >= rise * share / 2
    if not grown.any():
        least_wait = step_times.phase(Phase.WAIT).min(axis=0, keepdims=True)
        return shift if shift.growth(least_wait)[0] >= rise / 2 else None
    spared = growth < np.median(growth[grown]) / 4
    everyone = spared.sum() < max(len(growth) // 10, 1)
    return replace(shift, grown=np.flatnonzero(~spared if everyone else grown), everyone=bool(everyone))
