"""Finds a sudden, lasting rise in the job's step time, and the ranks whose own work rose with it."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from rankwatch.detectors.speed.work import Measure, WorkChange, changes_between, last_change, levels, reasons_for
from rankwatch.detectors.words import cost
from rankwatch.schema.finding import Finding
from rankwatch.schema.phases import OWN_PHASES, Phase
from rankwatch.state.quantiles import median, quantile
from rankwatch.state.step_times import Indices, StepTimes, blocks, lower_median, noise_of, severity_of
from rankwatch.state.window import Floats

MIN_ROWS, MIN_SECONDS = 8, 5.0  # The least data to compare, before the rise and after it.
# Step time on a shared machine varies by 10% for seconds at a time, so a small rise must last longer to count.
SMALL_RATIO, LARGE_RATIO, SMALL_LASTS_SECONDS = 1.10, 1.25, 30.0
# This share of the rise must show between the half windows just before and after it. A steady drift shows only half.
ABRUPT_SHARE = 0.75
SIGMAS = 7.0  # High, since the change point is the best of hundreds and is searched for in every tick.
OTHER_WORK = 1.25  # The work has changed under an open finding if some measure of it has by this factor.
RECOVERED_SHARE = 1 / 3  # The job has recovered once less than this share of the rise remains.


@dataclass(frozen=True)
class Shift:
    """A rise in step time. `before` and `after` select the rows of `step_times` on each side of it."""

    step_times: StepTimes
    before: slice
    after: slice
    usual_seconds: float
    seconds: float
    # Indices into `step_times.ranks` of the ranks whose own work rose. Empty if only waiting rose.
    grown: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    everyone: bool = True  # Nearly all ranks are affected, so none is a straggler.
    creeps: bool = False  # It rose little by little, between those rows.
    reasons: tuple[WorkChange, ...] = ()  # The changes in the work that explain it.

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(self.step_times.ranks[self.grown].tolist())

    @property
    def step(self) -> int:
        """The step with which the rise began."""
        return int(self.step_times.step[self.before if self.creeps else self.after][0])

    @cached_property
    def phase(self) -> Phase:
        """The phase whose mean over all ranks rose most. It is `wait` only if no rank's own work explains the rise."""
        growth = self.growth(np.stack([self.step_times.phase(phase) for phase in OWN_PHASES]))
        if growth.sum(axis=0).max() < (self.seconds - self.usual_seconds) / 4:
            return Phase.WAIT
        return OWN_PHASES[int(growth.mean(axis=1).argmax())]

    def growth(self, values: Floats) -> Floats:
        """How much each rank's median rose."""
        result: Floats = median(values[..., self.after], axis=-1) - median(values[..., self.before], axis=-1)
        return result

    def excess(self, values: Floats) -> float:
        """The mean rise among the ranks in `grown`."""
        return float(self.growth(values[self.grown]).mean())

    @property
    def ratio(self) -> float:
        return round(self.seconds / self.usual_seconds, 3)

    @property
    def evidence(self) -> dict[str, Any]:
        """What `still_slow` needs."""
        phase = self.phase
        spent = self.step_times.phase(phase)[self.grown if len(self.grown) else slice(None)]
        return {
            "usual_seconds": self.usual_seconds,
            "risen_seconds": self.seconds,
            "creeps": self.creeps,
            "slow_phase": (phase.value, *(float(median(spent[:, rows])) for rows in (self.before, self.after))),
            "work": levels(self.step_times, self.after),
        }


@lru_cache(maxsize=1)  # Several detectors ask in each tick.
def find_shift(step_times: StepTimes) -> Shift | None:
    """The rise in step time within the window, if it is large, abrupt and lasting, and the work doesn't explain it."""
    seconds = step_times.seconds
    least = step_times.rows_covering(MIN_SECONDS, MIN_ROWS)
    if (
        len(step_times) < least + MIN_ROWS
        or lower_median(seconds[-least:]) < SMALL_RATIO * np.sort(seconds)[MIN_ROWS // 2]
    ):
        return None
    # The baseline begins where the work last changed. The rows before that are tried too, since work that changes
    # back and forth must not hide a fault.
    changed_at = last_change(step_times)
    for start in dict.fromkeys((changed_at, 0)):
        if shift := _rise_from(step_times, start, least):
            changes = changes_between(step_times, shift.before, shift.after)
            # A baseline that holds two kinds of work can't show how large a rise is to be expected.
            is_mixed = start < changed_at and abs(changed_at - shift.after.start) > least
            if not changes or not reasons_for(0.0 if is_mixed else shift.ratio - 1, shift.phase, changes):
                return attribute(shift)
    return None


def _rise_from(step_times: StepTimes, start: int, least: int) -> Shift | None:
    """The rise among the rows from `start` on. It must last for `least` rows."""
    seconds, end = step_times.seconds, len(step_times)
    if end - start < least + MIN_ROWS:
        return None
    at = start + _change_point(seconds[start:])
    before, after = slice(max(at - max(end - at, 2 * least), start), at), slice(at, end)
    earlier, later = seconds[before], seconds[after]
    if len(later) < least or len(earlier) < MIN_ROWS or step_times.counted_seconds[start:at].sum() < MIN_SECONDS / 2:
        return None
    usual = float(max(median(earlier), median(seconds[start:at])))
    rise = float(median(later)) - usual
    lasting_rows = step_times.rows_covering(SMALL_LASTS_SECONDS, 2 * MIN_ROWS)
    lasting = len(later) >= min(lasting_rows, max(end // 2, 128))
    if (
        usual <= 0
        or rise < usual * ((SMALL_RATIO if lasting else LARGE_RATIO) - 1)
        or rise < usual * step_times.tolerance.min_rise
        or rise < SIGMAS * noise_of(seconds[start:]) * np.sqrt(1 / len(earlier) + 1 / len(later))
        or quantile(later, 0.25) <= quantile(earlier, 0.75)
        or min(median(block) for block in [*blocks(later), later[-MIN_ROWS:]]) < usual + rise / 2
        or median(later[: len(later) // 2]) - median(earlier[len(earlier) // 2 :]) < ABRUPT_SHARE * rise
    ):
        return None
    return Shift(step_times, before, after, usual, usual + rise)


def still_slow(step_times: StepTimes, finding: Finding) -> list[Finding]:
    """Keep or update an open finding while steps stay slow, and return `[]` once they recover.

    Uses the baseline in the finding's evidence, since the steps before the rise may have left the window.
    """
    usual, risen = finding.evidence["usual_seconds"], finding.evidence["risen_seconds"]
    if len(step_times) < MIN_ROWS:
        return [finding]
    # A creep is measured by the mean of more rows, which also shows what happens only every few steps.
    middle, length = (np.mean, 2) if finding.evidence.get("creeps") else (median, 1)
    rows = slice(-step_times.rows_covering(length * MIN_SECONDS, length**2 * MIN_ROWS), None)
    seconds = float(middle(step_times.seconds[rows]))
    if (phase_ratio := _phase_ratio_under_new_work(step_times, rows, finding)) is not None:
        return [finding] if phase_ratio >= RECOVERED_SHARE else []
    if seconds < usual + RECOVERED_SHARE * (risen - usual):
        return []
    if seconds <= risen:  # While recovering, it keeps its earlier figures.
        return [finding]
    ratio = round(seconds / usual, 3)
    details = tuple(cost(seconds, ratio) if row[0] == "cost" else row for row in finding.details)
    return [replace(finding, slowdown_ratio=ratio, severity=severity_of(ratio), details=details)]


def _phase_ratio_under_new_work(step_times: StepTimes, rows: slice, finding: Finding) -> float | None:
    """If the work has changed since the finding opened, the share of the rise that is left in its phase.

    Step time then says nothing about the fault. The phase's time is taken to follow the size of the batches.
    """
    now, then = levels(step_times, rows), finding.evidence.get("work", {})
    ratios = {name: now[name] / level for name, level in then.items() if level and now.get(name)}
    if all(1 / OTHER_WORK < ratio < OTHER_WORK for ratio in ratios.values()):
        return None
    name, usual, risen = finding.evidence["slow_phase"]
    ranks = np.isin(step_times.ranks, finding.ranks or step_times.ranks)
    if not ranks.any() or risen <= usual:
        return None
    seconds = float(step_times.phase(Phase.named(name))[ranks, rows].mean())
    return float((seconds / max(ratios.get(Measure.BATCH_SIZE.value, 1.0), 1.0) - usual) / (risen - usual))


def _change_point(seconds: Floats) -> int:
    """The split with the largest standardised rise in the mean, once spikes are clipped."""
    clipped = np.clip(seconds, *quantile(seconds, [0.02, 0.98])).astype(np.float64)
    rows = np.arange(1, len(seconds))
    shortfall = np.cumsum(clipped.mean() - clipped)[:-1]
    return int(np.argmax(shortfall / np.sqrt(rows * (len(seconds) - rows)))) + 1


def attribute(shift: Shift) -> Shift | None:
    """Fill in which ranks' own work rose. Returns None if neither work nor waiting explains the rise."""
    step_times, rise = shift.step_times, shift.seconds - shift.usual_seconds
    growth = shift.growth(step_times.own)
    # In a pipeline a rank works for only part of the step, so its share of a common rise is smaller.
    share = np.maximum(median(step_times.own[:, shift.before], axis=1) / shift.usual_seconds, 0.5)
    grown = growth >= rise * share / 2
    if not grown.any():
        least_wait = step_times.waiting.min(axis=0, keepdims=True)
        return shift if shift.growth(least_wait)[0] >= rise / 2 else None
    unaffected = growth < median(growth[grown]) / 4
    everyone = unaffected.sum() < max(len(growth) // 10, 1)
    return replace(shift, grown=np.flatnonzero(~unaffected if everyone else grown), everyone=bool(everyone))
