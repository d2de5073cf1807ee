"""How long a job may go without a step, learned from its steps and from the pauses that it has survived."""

import numpy as np

from rankwatch.state.job import Job

MIN_HANG_TIMEOUT_SECONDS = 20.0
STARTUP_HANG_TIMEOUT_SECONDS = 60.0
USUAL_STEPS = 5  # The hang timeout is at least this many usual steps,
LONGEST_STEPS = 1.5  # and this many times the longest step that the job has survived.


def hang_timeout(job: Job) -> float:
    if job.settings.hang_after is not None:
        return job.settings.hang_after
    if not any(record.report.steps for record in job.rank_records):
        return STARTUP_HANG_TIMEOUT_SECONDS
    totals = job.totals
    usual = usual_seconds(job) or totals.usual_step_seconds  # A restarted hub has only the latter.
    least = MIN_HANG_TIMEOUT_SECONDS
    if not usual or all(record.report.steps < 2 for record in job.rank_records):  # The second step may compile as well.
        least = max(STARTUP_HANG_TIMEOUT_SECONDS, LONGEST_STEPS * totals.step_seconds * (sum(totals.step_counts) == 1))
    return max(least, USUAL_STEPS * usual, LONGEST_STEPS * totals.longest_step_seconds)


def usual_seconds(job: Job) -> float | None:
    return float(np.median(job.step_times.seconds)) if len(job.step_times) else None
