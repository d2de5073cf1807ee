"""What changed between two runs, and whether that is more than their own noise."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rankwatch.schema.overview import Gauges
from rankwatch.schema.phases import PAUSE_PHASES, STEP_PHASES
from rankwatch.schema.status import Status
from rankwatch.state.window import PAUSE_SHARE, Floats
from rankwatch.views.status import counted_ratio

# Warm-up is this share of a run or this many steps, whichever is less, and at least the first step.
WARM_UP_SHARE, WARM_UP_STEPS = 0.1, 20
BLOCKS = 10  # Neighbouring steps are correlated, so noise is estimated from the means of this many blocks of steps.
MIN_BLOCKS = 4  # With fewer, the estimate of noise is too rough to use.
T_VALUES = {4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}  # Student's t at 95%, by number of blocks.
# The least noise, as a share of a step. Two launches of one job differ by this, however steady each is.
FLOOR_RATIO = 0.01
MEMORY_NOISE_RATIO = 0.05  # A peak is one figure, with no spread of its own. Allocators vary by a few percent.
PAUSES = tuple(phase.value for phase in PAUSE_PHASES)


@dataclass(frozen=True)
class Estimate:
    value: float
    margin: float | None  # Half of the 95% interval, or None if there are too few steps.


@dataclass(frozen=True)
class Measured:
    status: Status
    gauges: Gauges
    steps: int
    figures: dict[str, Estimate]
    work_per_step: dict[str, float]  # The mean over all steps, in each unit that the run counts.


@dataclass(frozen=True)
class Difference:
    name: str
    before: float
    after: float
    noise: float | None

    @property
    def is_real(self) -> bool | None:
        return None if self.noise is None else abs(self.after - self.before) > self.noise


@dataclass(frozen=True)
class Comparison:
    slower_ratio: float  # How much longer the same work takes in the second run. 0.1 is 10% longer.
    basis: Difference  # The rate that `slower_ratio` is computed from.
    rates: list[Difference]
    times: list[Difference]
    memory: list[Difference]

    def fails(self, limit_ratio: float) -> bool:
        return self.slower_ratio > limit_ratio and self.basis.is_real is not False


def measure(
    status: Status, gauges: Gauges, names: Sequence[str], entries: Iterable[tuple[int, Floats]]
) -> Measured | None:
    """Estimate a run's rates and times, or return None if no step after the first was timed.

    Each entry is its number of steps and an array of rank by `names`.
    """
    at = {name: index for index, name in enumerate(names)}
    timed_at = [at["seconds"], *(at[phase.value] for phase in STEP_PHASES)]
    pauses_at = [at[name] for name in PAUSES]
    counts, means, paused = [], [], []
    for steps, table in entries:
        known = table[np.isfinite(table.take(timed_at, axis=1)).all(axis=1)]
        if not len(known):  # A step whose phases weren't timed still has its length.
            known = table[np.isfinite(table[:, at["seconds"]])]
        if len(known):
            counts.append(steps)
            means.append(known.mean(axis=0, dtype=float))
            pauses = known.take(pauses_at, axis=1).sum(axis=1)
            paused.append(bool(pauses.max() > PAUSE_SHARE * means[-1][at["seconds"]]))
    weights = np.array(counts, float)
    warm = weights.cumsum() - weights >= max(min(WARM_UP_SHARE * weights.sum(), WARM_UP_STEPS), 1)
    if not warm.any():
        return None
    columns = dict(zip(names, np.array(means).T, strict=True))
    training = warm & ~np.array(paused)
    training = training if 2 * training.sum() >= warm.sum() else warm  # Pauses in most steps are part of the work.
    ones, seconds = np.ones_like(weights), columns["seconds"]
    fractions = {"steps/s": (ones, seconds), "step": (seconds, ones)}
    for unit in ("samples", "tokens"):
        if np.nansum(columns[unit]):
            counted = counted_ratio(status, f"{unit}_per_second") * max(status.world_size, 1)
            fractions[f"{unit}/s"] = columns[unit] * counted, seconds
    fractions |= {phase.value: (columns[phase.value], ones) for phase in STEP_PHASES}
    figures = {}
    for name, (above, below) in fractions.items():
        used = (warm if name in PAUSES else training) & np.isfinite(above)
        if (below * weights)[used].sum() > 0:
            figures[name] = _estimate((above * weights)[used], (below * weights)[used])
    if "steps/s" not in figures:
        return None
    work_per_step = {}
    for unit in ("samples", "tokens", "steps"):
        if f"{unit}/s" in figures and np.nansum(work := fractions[f"{unit}/s"][0] * weights):
            work_per_step[unit] = float(np.nansum(work) / weights[np.isfinite(work)].sum())
    return Measured(status, gauges, int(weights[training].sum()), figures, work_per_step)


def _estimate(above: Floats, below: Floats) -> Estimate:
    """Estimate `sum(above) / sum(below)`, with a margin from the spread between blocks of steps."""
    value, blocks = float(above.sum() / below.sum()), min(len(above), BLOCKS)
    if blocks < MIN_BLOCKS:
        return Estimate(value, None)
    residuals = np.array([block.sum() for block in np.array_split(above - value * below, blocks)])
    return Estimate(value, T_VALUES[blocks] * float(residuals.std(ddof=1) * math.sqrt(blocks) / below.sum()))


def compare(before: Measured, after: Measured) -> Comparison:
    def differences(names: Iterable[str], floor_of: Callable[[Estimate], float]) -> list[Difference]:
        found = []
        for name in names:
            old, new = before.figures.get(name), after.figures.get(name)
            if old is not None and new is not None and (old.value or new.value):
                noise = None if old.margin is None or new.margin is None else math.hypot(old.margin, new.margin)
                floor = FLOOR_RATIO * floor_of(old)
                found.append(Difference(name, old.value, new.value, None if noise is None else max(noise, floor)))
        return found

    rates = differences(("tokens/s", "samples/s", "steps/s"), lambda old: old.value)
    times = differences(("step", *(phase.value for phase in STEP_PHASES)), lambda _: before.figures["step"].value)
    peaks = {
        "largest rank": (_peak_rank_bytes(before), _peak_rank_bytes(after)),
        "fullest GPU": (before.gauges.peak_gpu_bytes, after.gauges.peak_gpu_bytes),
    }
    memory = [Difference(name, old, new, MEMORY_NOISE_RATIO * old) for name, (old, new) in peaks.items() if old and new]
    basis = next(rate for rate in rates if rate.before and rate.after)
    return Comparison(basis.before / basis.after - 1, basis, rates, times, memory)


def _peak_rank_bytes(run: Measured) -> int | None:
    return run.gauges.peak_rank_bytes or max((rank.memory_bytes or 0 for rank in run.status.ranks), default=None)
