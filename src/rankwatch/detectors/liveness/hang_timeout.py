"""The hang timeout: how long a job may go without a step. It adapts to the job's step times and earlier pauses."""

from rankwatch.state.job import Job
from rankwatch.state.quantiles import median

MIN_HANG_TIMEOUT_SECONDS = 20.0  # Even with fast steps, logging or a slow disk can pause a job for seconds.
STARTUP_HANG_TIMEOUT_SECONDS = 60.0  # The first steps also load data and compile.
USUAL_STEPS = 5  # The timeout is at least this many times the median step.
LONGEST_STEPS = 1.5  # It is also at least this many times the longest step so far.


def hang_timeout(job: Job) -> float:
    if job.settings.hang_after is not None:
        return job.settings.hang_after
    if not any(record.report.steps for record in job.rank_records):
        return STARTUP_HANG_TIMEOUT_SECONDS
    totals = job.totals
    usual = usual_seconds(job) or totals.usual_step_seconds  # A restarted hub has only the saved totals.
    least = MIN_HANG_TIMEOUT_SECONDS
    if not usual or all(record.report.steps < 2 for record in job.rank_records):  # The second step may compile as well.
        least = max(STARTUP_HANG_TIMEOUT_SECONDS, LONGEST_STEPS * totals.step_seconds * (sum(totals.step_counts) == 1))
    return max(least, USUAL_STEPS * usual, LONGEST_STEPS * totals.longest_step_seconds)


def usual_seconds(job: Job) -> float | None:
    """The median step time in the window, or None if the window is empty."""
    return float(median(job.step_times.seconds)) if len(job.step_times) else None
