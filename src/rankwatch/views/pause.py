"""Counts a hang, or another pause that no step has ended yet, in the status object.

The job's totals only hold completed steps, and the step that ends a hang brings the whole hang with it. So an open
pause is added to each status and never to the totals. Nothing is counted twice, and no counter in /metrics falls.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from rankwatch.schema.finding import Finding, Kind, State
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.status import JobPhase, Status, Use
from rankwatch.schema.throughput import Rate
from rankwatch.state.job import Job
from rankwatch.state.job_totals import holds_pause
from rankwatch.state.rank_record import seconds_without_a_step

MIN_PAUSE_SECONDS = 5.0  # A shorter pause is counted soon enough by the step that ends it.
MIN_PAUSE_STEPS = 3  # A job with long steps isn't shown as paused between two of them.


def looks_paused(quiet_seconds: float, step_seconds: float) -> bool:
    """Whether to tell the user that a job makes no steps, after this long without one."""
    return quiet_seconds > max(MIN_PAUSE_SECONDS, MIN_PAUSE_STEPS * step_seconds)


def with_open_pause(status: Status, job: Job, *, recent: bool) -> Status:
    """Return the status with any current pause counted.

    `recent` means that its rates cover only the last seconds, so a pause makes them zero.
    """
    seconds, usual = seconds_without_a_step(job.rank_records), job.totals.usual_step_seconds
    if status.state is JobPhase.FINISHED:  # Ranks that handle SIGTERM exit with status 0, also from a hang.
        is_pause = any(end.in_hang and end.ending.asked_to_stop for end in job.rank_exits.values())
    else:
        is_long = bool(usual) and seconds > MIN_PAUSE_SECONDS and holds_pause(seconds, usual)
        is_pause = job.is_hung or (is_long and _is_training(job))
    if not is_pause or seconds <= usual:
        return replace(status, paused_seconds=0.0)
    status = _counted(status, seconds, usual)
    status = show_waiting(status, {record.rank for record in job.rank_records if record.report.waiting_in})
    if not recent:
        return status
    samples, tokens = (rate and 0.0 for rate in (status.samples_per_second, status.tokens_per_second))
    return replace(status, samples_per_second=samples, tokens_per_second=tokens)


def with_saved_pause(status: Status, findings: Iterable[Finding]) -> Status:
    """Count an open pause in a status from an earlier release, which left it out. Its finding gives its length."""
    finding = open_pause_finding(findings)
    if status.paused_seconds is not None or finding is None or status.state is JobPhase.FINISHED:
        return status
    seconds = finding.evidence.get("seconds")
    usual = status.mean_step_seconds or 0.0
    if not isinstance(seconds, int | float) or seconds <= usual:
        return status
    return show_waiting(_counted(status, seconds, usual), victims_of(finding))


def open_pause_finding(findings: Iterable[Finding]) -> Finding | None:
    return next((f for f in findings if f.state is State.OPEN and f.kind in (Kind.HANG, Kind.STALL)), None)


def victims_of(finding: Finding | None) -> set[int]:
    """The ranks that only wait for the culprit.

    Under NCCL their phase doesn't show it, since the call returns early.
    """
    ranks = finding.evidence.get("waiting_ranks") if finding else None
    return {rank for rank in ranks if isinstance(rank, int)} if isinstance(ranks, list) else set()


def show_waiting(status: Status, waiting: Collection[int]) -> Status:
    """Set these ranks' phase to `wait`. They report the phase that called the collective, and would look busy."""
    ranks = tuple(replace(rank, phase=Phase.WAIT) if rank.rank in waiting else rank for rank in status.ranks)
    return replace(status, ranks=ranks)


def _is_training(job: Job) -> bool:
    """Whether the job is in its training loop: not starting, not restarting, and not past the end of the script."""
    reports = [record.report for record in job.rank_records]
    leaving = all(report.leaving for report in reports) and job.phase is not JobPhase.FAILED
    done = leaving or any(report.state is RankState.FINISHED for report in reports)
    return any(report.steps for report in reports) and not done


def _counted(status: Status, seconds: float, usual_step_seconds: float) -> Status:
    """Add a pause to the status's rates and lost time, less the time that a usual step would have taken anyway."""
    lost, whole = seconds - usual_step_seconds, status.throughput
    stepped = whole.seconds if whole else status.steps * usual_step_seconds
    kept_ratio = stepped / (stepped + lost)

    def slowed(rate: Rate | None) -> Rate | None:
        return rate and replace(rate, total=rate.total * kept_ratio)

    if whole is not None:
        samples, tokens = slowed(whole.samples_per_second), slowed(whole.tokens_per_second)
        whole = replace(whole, seconds=stepped + lost, samples_per_second=samples, tokens_per_second=tokens)
    pauses = status.rank_seconds.get(Use.PAUSES.value, 0.0) + lost * len(status.ranks)
    return replace(
        status,
        paused_seconds=seconds,
        samples_per_second=status.samples_per_second and status.samples_per_second * kept_ratio,
        tokens_per_second=status.tokens_per_second and status.tokens_per_second * kept_ratio,
        throughput=whole,
        rank_seconds=status.rank_seconds | {Use.PAUSES.value: pauses},
    )
