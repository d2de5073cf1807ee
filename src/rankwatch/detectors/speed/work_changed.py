"""`work_changed`: step time has changed because the job does more or less in a step. It has a new baseline."""

from collections.abc import Sequence

import numpy as np

from rankwatch.base.text import duration
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.speed.creep import find_creep
from rankwatch.detectors.speed.shift import MIN_ROWS, SMALL_RATIO
from rankwatch.detectors.speed.work import SIDE_ROWS, WorkChange, changes_between, last_change
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.state.job import Job
from rankwatch.state.quantiles import median
from rankwatch.state.step_times import WARNING_RATIO, StepTimes, lower_median

LASTS_SECONDS = 4.0  # The new work must last this long. Trainable parameters have been counted again by then.
RECENT_SECONDS, RECENT_ROWS = 20.0, 2 * SIDE_ROWS[-1]  # A change that is older than this is not reported.
CLEAR_SECONDS = 30.0  # Changes that follow each other closely, as in a ramp, are one finding.


def detect(job: Job, _open_findings: Sequence[Finding]) -> list[Finding]:
    if found := _abrupt(job.step_times):
        return [found]
    creep = find_creep(job)
    if creep is None or not creep.reasons:
        return []
    return [_finding("since", creep.step, creep.reasons, creep.usual_seconds, creep.seconds)]


def _abrupt(step_times: StepTimes) -> Finding | None:
    least, seconds = step_times.rows_covering(LASTS_SECONDS, MIN_ROWS), step_times.seconds
    if len(step_times) < least + MIN_ROWS:
        return None
    recent_rows = step_times.rows_covering(RECENT_SECONDS, RECENT_ROWS)
    recent, earlier = (
        float(lower_median(rows)) for rows in (seconds[-least:], seconds[-recent_rows - least :][:least])
    )
    if max(recent, earlier) < WARNING_RATIO * min(recent, earlier):  # Most ticks end here.
        return None
    at = last_change(step_times)
    rows = len(step_times) - at
    if not at or not least <= rows <= recent_rows:
        return None
    # One measure can show a change a little later than another, so the rows just before `at` are left out.
    before, after = slice(max(at - 3 * least, 0), max(at - least, MIN_ROWS)), slice(at, None)
    usual, new = float(median(seconds[before])), float(median(seconds[after]))
    changes = changes_between(step_times, before, after)
    if not changes or min(usual, new) <= 0 or max(usual, new) < SMALL_RATIO * min(usual, new):
        return None
    is_new = np.abs(seconds - new) < np.abs(seconds - usual)
    step = step_times.onset(np.where(is_new, 1.0, -1.0) - 2.0 * (np.arange(len(seconds)) < before.start))
    return _finding("at", step, changes, usual, new)


def _finding(word: str, step: int, changes: Sequence[WorkChange], usual: float, seconds: float) -> Finding:
    return Finding(
        kind=Kind.WORK_CHANGED,
        severity=Severity.INFO,
        cause=changes[0].measure.value,
        step=step,
        summary=f"{changes[0]} {word} step {step}. A step takes {duration(seconds)} instead of {duration(usual)}, "
        "which is the new baseline",
        advice="Nothing, if the job is meant to change like this.",
        details=tuple(("change", str(change)) for change in changes),
        evidence={
            "usual_seconds": usual,
            "step_seconds": seconds,
            "changes": {change.measure.value: [change.before, change.after] for change in changes},
        },
    )


DETECTOR = Detector(kinds={Kind.WORK_CHANGED}, detect=detect, clear_after_seconds=CLEAR_SECONDS)
