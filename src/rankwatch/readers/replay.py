"""Feeds recorded steps to the detectors, on a nominal clock that doesn't depend on how long the steps took.

The live detectors require a fault to last some seconds, so that a brief slowdown is no finding. A table must be judged
by its steps, however short they are. So a typical step counts for a nominal time, which is chosen from the number of
steps and from how steady they are.
"""

from collections.abc import Iterable

import numpy as np

from rankwatch.base.text import plural
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.detectors.speed import imbalance
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.rows import stride_of
from rankwatch.state.job import Job
from rankwatch.state.step_times import LIVE, StepTimes, Tolerance
from rankwatch.state.window import Floats, Row

# All seconds in these constants are on the nominal clock.
MIN_TABLE_SECONDS = 20.0  # Twice what the slowest detector needs, so that any table with enough rows is judged.
STEADY_TABLE_SECONDS = 128.0  # A steady table lasts at least this long, so a straggler must span 3% of its steps.
STEADY_STEP_SECONDS = 0.25  # A steady step lasts at least this long, so in a long table 16 slow steps are enough.
MAX_STEP_SECONDS = 2.0  # With longer steps, the detectors' minimum row counts decide instead of their seconds.
JUDGE_EVERY_SECONDS = 1.0  # As often as the hub judges a healthy job.
MAX_JUDGMENTS = 5000  # A very long table is judged less often, so that it takes only seconds.

# Nine steps in ten of a GPU job are within 1 to 4% of the step before. Steps of milliseconds differ by 20% and more.
STEADY_JITTER, JITTER_QUANTILE = 0.05, 0.9
# The largest jumps in step time that are ignored. Warm-up makes one and a spike makes two, and in a short table they
# would look like jitter.
LONE_JUMPS = 3
# In a short, noisy table, a slowdown must be twice the jitter, since on a busy host step time drifts by about its
# jitter for seconds. A rise of 90% always counts.
RISE_JITTERS, ALWAYS_A_RISE = 2.0, 0.9
TIE_MARGIN = 1.0001  # Keeps equal steps from adding up to exactly a detector's threshold, where rounding would decide.

TOO_SHORT = "too_short"  # The cause of the `not_measuring` finding for an input with too few steps.


class RecordedJob(Job):
    """A job whose detectors judge with the tolerance that suits its table."""

    tolerance = LIVE
    _scaled_step_times: StepTimes | None = None

    def take(self, row: Row) -> None:
        super().take(row)
        self._scaled_step_times = None

    @property
    def step_times(self) -> StepTimes:
        if self._scaled_step_times is None:
            self._scaled_step_times = StepTimes(self.window, self.peer_groups.indices, self.tolerance)
        return self._scaled_step_times


def replay(
    job: RecordedJob, rows: Iterable[Row], step_seconds: Floats, steps: Floats, source: str = "table"
) -> list[Finding]:
    """Judge the rows, given each row's step time and number of steps. Findings' times are seconds of training.

    `source` is what a finding calls the input if it is too short to judge.
    """
    job.tolerance = _tolerance(step_seconds, steps)
    scale = job.tolerance.time_scale
    ends = np.cumsum(step_seconds * steps).tolist()
    every = max(JUDGE_EVERY_SECONDS / scale, ends[-1] / MAX_JUDGMENTS)
    detectors, judged_at, run_began = DetectorRunner(), 0.0, 0.0
    usable_rows, was_enough = 0, False
    run: list[Row] = []
    for index, (row, elapsed) in enumerate(zip(rows, ends, strict=True)):
        run.append(row)
        is_last = index == len(ends) - 1
        # Short steps are judged in runs, as an agent would forward them.
        stride = stride_of(scale * (elapsed - run_began) / len(run), job.world_size)
        if len(run) < stride and row.step > 1 and not is_last:
            continue
        job.take(_merged(run))
        run, run_began = [], elapsed
        if elapsed - judged_at >= every or is_last:
            judged_at = elapsed
            detectors.judge(job, round(elapsed, 3))
            usable_rows = len(job.step_times)
            was_enough |= usable_rows >= job.step_times.rows_covering(imbalance.MIN_SECONDS, imbalance.MIN_ROWS)
    findings = detectors.findings.all
    if was_enough or any(f.kind is not Kind.NOT_MEASURING and f.severity is not Severity.INFO for f in findings):
        return findings
    return [*findings, too_short(findings, usable_rows, source)]


def _tolerance(step_seconds: Floats, steps: Floats) -> Tolerance:
    """Chooses the nominal clock. It uses only ratios of times, so their unit has no effect."""
    timed = step_seconds > 0
    if not timed.any():
        return LIVE
    step_seconds, steps = step_seconds[timed], steps[timed]
    # The median leaves out warm-up and pauses. The mean is the lesser where many steps are far shorter than the rest.
    typical = min(float(np.median(step_seconds)), float(np.average(step_seconds, weights=steps)))
    # A row that is the mean of several steps hides their jitter, by the square root of their number.
    jumps = np.sort(np.abs(np.diff(step_seconds)) * np.sqrt(steps[1:]))[:-LONE_JUMPS] / typical
    jitter = float(np.quantile(jumps, JITTER_QUANTILE)) if len(jumps) else 0.0
    # With twice the jitter, it takes four times the steps to be as sure.
    steadiness = (STEADY_JITTER / max(jitter, STEADY_JITTER)) ** 2
    count = float(steps.sum())
    nominal = steadiness * max(STEADY_TABLE_SECONDS / count, STEADY_STEP_SECONDS)
    min_rise = 0.0
    if nominal * count < MIN_TABLE_SECONDS:  # Too few steps to tell a small fault from a briefly busy host.
        nominal, min_rise = MIN_TABLE_SECONDS / count, min(RISE_JITTERS * jitter, ALWAYS_A_RISE)
    return Tolerance(min(nominal, MAX_STEP_SECONDS) * TIE_MARGIN / typical, min_rise, min_rise / RISE_JITTERS)


def _merged(run: list[Row]) -> Row:
    if len(run) == 1:
        return run[0]
    steps = [row.steps for row in run]
    return Row(run[-1].step, sum(steps), np.average([row.values for row in run], axis=0, weights=steps))


def too_short(others: list[Finding], usable_rows: int, source: str) -> Finding:
    """The finding that says that there are too few steps to rule out a fault."""
    number = 1 + sum(finding.kind is Kind.NOT_MEASURING for finding in others)
    return Finding(
        id=f"{Kind.NOT_MEASURING.value}-{number}",
        kind=Kind.NOT_MEASURING,
        severity=Severity.WARNING,
        cause=TOO_SHORT,
        summary=f"the {source} is too short to judge: it has {plural(usable_rows, 'usable step')}, "
        f"and it takes {imbalance.MIN_ROWS} with a time above 0 to rule out a fault",
        advice="Record more steps. The first step doesn't count, nor do those with evaluation or a checkpoint.",
        evidence={"usable_steps": usable_rows, "needed_steps": imbalance.MIN_ROWS},
    )
