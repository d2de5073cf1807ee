"""Finds a sudden, lasting rise in the job's step time, and the ranks whose own work rose with it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rankwatch.detectors.words import cost
from rankwatch.schema.finding import Finding
from rankwatch.state.step_times import Indices, StepTimes, blocks, lower_median, severity_of
from rankwatch.state.window import Floats

MIN_ROWS, MIN_SECONDS = 8, 5.0  # The least data to compare, before the rise and after it.
# Step time on a shared machine varies by 10% for seconds at a time, so a small rise must last longer to count.
SMALL_RATIO, LARGE_RATIO, SMALL_LASTS_SECONDS = 1.10, 1.25, 30.0
# This share of the rise must show between the half windows just before and after it. A steady drift shows only half.
ABRUPT_SHARE = 0.75
SIGMAS = 7.0  # High, since the change point is the best of hundreds and is searched for in every tick.
SAME_WORK = 1.03  # If batches grew by more than this, slower steps are expected.
RECOVERED_SHARE = 1 / 3  # The job has recovered once less than this share of the rise remains.


@dataclass(frozen=True)
class Shift:
    """A rise in step time. `before` and `after` select the rows on each side of it."""

    before: slice
    after: slice
    usual_seconds: float
    seconds: float
    grown: Indices  # Indices into `step_times.ranks` of the ranks whose own work rose. Empty if only waiting rose.
    everyone: bool

    def growth(self, values: Floats) -> Floats:
        """How much each rank's median rose."""
        result: Floats = np.median(values[:, self.after], axis=1) - np.median(values[:, self.before], axis=1)
        return result

    def excess(self, values: Floats) -> float:
        """The mean rise among the ranks in `grown`."""
        return float(self.growth(values[self.grown]).mean())

    @property
    def ratio(self) -> float:
        return round(self.seconds / self.usual_seconds, 3)

    @property
    def evidence(self) -> dict[str, Any]:
        return {"usual_seconds": self.usual_seconds, "risen_seconds": self.seconds}


def find_shift(step_times: StepTimes) -> Shift | None:
    """The rise in step time within the window, if it is large, abrupt and lasting, and batches haven't grown."""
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
    lasting_rows = step_times.rows_covering(SMALL_LASTS_SECONDS, 2 * MIN_ROWS)
    lasting = len(later) >= min(lasting_rows, max(len(step_times) // 2, 128))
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
    """Keep or update an open finding while steps stay slow, and return `[]` once they recover.

    Uses the baseline in the finding's evidence, since the steps before the rise may have left the window.
    """
    usual, risen = finding.evidence["usual_seconds"], finding.evidence["risen_seconds"]
    if len(step_times) < MIN_ROWS:
        return [finding]
    recent = step_times.seconds[-step_times.rows_covering(MIN_SECONDS, MIN_ROWS) :]
    seconds = float(np.median(recent))
    if seconds < usual + RECOVERED_SHARE * (risen - usual):
        return []
    if seconds <= risen:  # While recovering, it keeps its earlier figures.
        return [finding]
    ratio = round(seconds / usual, 3)
    details = tuple(cost(seconds, ratio) if row[0] == "cost" else row for row in finding.details)
    return [replace(finding, slowdown_ratio=ratio, severity=severity_of(ratio), details=details)]


def _noise(seconds: Floats) -> float:
    """The standard deviation of a step's time, from successive differences with the spikes clipped."""
    jumps = np.abs(np.diff(seconds))
    return float(np.sqrt(np.mean(np.minimum(jumps, np.quantile(jumps, 0.9)) ** 2) / 2))


def _change_point(seconds: Floats) -> int:
    """The split with the largest standardised rise in the mean, once spikes are clipped."""
    clipped = np.clip(seconds, *np.quantile(seconds, [0.02, 0.98])).astype(np.float64)
    rows = np.arange(1, len(seconds))
    shortfall = np.cumsum(clipped.mean() - clipped)[:-1]
    return int(np.argmax(shortfall / np.sqrt(rows * (len(seconds) - rows)))) + 1


def _attribute(step_times: StepTimes, shift: Shift) -> Shift | None:
    """Fill in which ranks' own work rose. Returns None if neither work nor waiting explains the rise."""
    rise = shift.seconds - shift.usual_seconds
    growth = shift.growth(step_times.own)
    # In a pipeline a rank works for only part of the step, so its share of a common rise is smaller.
    share = np.maximum(np.median(step_times.own[:, shift.before], axis=1) / shift.usual_seconds, 0.5)
    grown = growth >= rise * share / 2
    if not grown.any():
        least_wait = step_times.waiting.min(axis=0, keepdims=True)
        return shift if shift.growth(least_wait)[0] >= rise / 2 else None
    unaffected = growth < np.median(growth[grown]) / 4
    everyone = unaffected.sum() < max(len(growth) // 10, 1)
    return replace(shift, grown=np.flatnonzero(~unaffected if everyone else grown), everyone=bool(everyone))
