"""How long a job may go without a step, learned from its steps and from the pauses that it has survived."""

import numpy as np

from rankwatch.state.job import Job

MIN_PATIENCE_SECONDS = 20.0
STARTUP_PATIENCE_SECONDS = 60.0
USUAL_STEPS = 5  # Patience, in usual steps,
LONGEST_STEPS = 1.5  # and in the longest step that the job has survived.


def patience(job: Job) -> float:
    if job.settings.hang_after is not None:
        return job.settings.hang_after
    if not any(track.report.steps for track in job.tracks):
        return STARTUP_PATIENCE_SECONDS
    tally = job.tally
    usual = usual_seconds(job) or tally.usual_step_seconds  # A restarted hub has only the latter.
    least = MIN_PATIENCE_SECONDS
    if not usual or all(track.report.steps < 2 for track in job.tracks):  # The second step may compile as well.
        least = max(STARTUP_PATIENCE_SECONDS, LONGEST_STEPS * tally.step_seconds * (sum(tally.step_counts) == 1))
    return max(least, USUAL_STEPS * usual, LONGEST_STEPS * tally.longest_step_seconds)


def usual_seconds(job: Job) -> float | None:
    return float(np.median(job.pace.seconds)) if len(job.pace) else None
