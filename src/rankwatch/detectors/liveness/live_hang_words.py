"""Builds the `hang` or `stall` finding of a watched job, once `hang.py` has decided who is blamed."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from rankwatch.base.text import duration, name_ranks
from rankwatch.detectors.liveness.hang_timeout import usual_seconds
from rankwatch.detectors.liveness.hang_words import (
    RETRY_ADVICE,
    Culprit,
    dead_thread_row,
    hang_finding,
    in_call,
    retry_row,
    stuck_device,
)
from rankwatch.detectors.liveness.ras import with_ras
from rankwatch.detectors.liveness.waits import Cause, WaitAnalysis
from rankwatch.detectors.words import locate, verb
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.stack_request import RankSnapshot, SelfReport
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord


def hang_of(job: Job, waits: WaitAnalysis, snapshots: Mapping[int, RankSnapshot], age: float) -> Finding:
    """The hang that `waits` describes, `age` seconds after the last step."""
    summary, step = _no_step(job, age)
    finding = hang_finding(
        waits,
        {rank: _culprit(job.ranks.get(rank), snapshots.get(rank), waits, rank) for rank in waits.late},
        summary=summary,
        locate=partial(locate, job),
        waiting_in={record.rank: record.report.waiting_in for record in job.rank_records},
        step=step,
        seconds=age,
    )
    return with_ras(finding, job.attempt.ras)


def hang_alone(job: Job, stuck: list[RankRecord], snapshots: Mapping[int, RankSnapshot]) -> Finding:
    """The hang of ranks that no other rank waits for."""
    is_stopped = all(record.report.state is RankState.STOPPED for record in stuck)
    waits = WaitAnalysis(Cause.STOPPED if is_stopped else Cause.BLOCKED, tuple(record.rank for record in stuck), ())
    age, step = min(record.step_age(job.now) for record in stuck), min(record.report.steps for record in stuck)
    summary = f"no step on {name_ranks(waits.late)} for {duration(age)}, after step {step}"
    finding = replace(hang_of(job, waits, snapshots, age), summary=summary, step=step)
    return (
        finding if is_stopped else replace(finding, advice="See what it is waiting for. The job can't end without it.")
    )


def stall_of(job: Job, late: list[RankRecord], waiting: list[RankRecord], age: float) -> Finding:
    """A stall: the `late` ranks have made no step for `age` seconds, and some still show signs of work."""
    latest = max(late, key=lambda record: record.worked_at)
    worker, idle_seconds = latest.report, job.now - latest.worked_at
    ranks = tuple(record.rank for record in late) if waiting and len(late) < job.world_size else ()
    who = f"{name_ranks(ranks)} {verb(ranks, 'is', 'are')}" if ranks else "the job is"
    summary, step = _no_step(job, age)
    return Finding(
        kind=Kind.STALL,
        severity=Severity.INFO,
        ranks=ranks,
        phase=worker.phase,
        step=step,
        where=worker.where,
        summary=f"{summary}, but {who} at work in {worker.where or worker.phase.value}"
        + (f" ({worker.working})" if worker.working else ""),
        advice="Nothing, if that work is meant to take this long.",
        evidence={"seconds": age, "idle_seconds": idle_seconds, "waiting_ranks": [record.rank for record in waiting]},
    )


def late_start(job: Job, waits: WaitAnalysis, age: float) -> Finding:
    """A stall for ranks that haven't reached `rankwatch.init()`, and may still be working."""
    return Finding(
        kind=Kind.STALL,
        severity=Severity.INFO,
        ranks=waits.late,
        phase=Phase.STARTUP,
        step=0,
        summary=f"{_no_step(job, age)[0]}, as {name_ranks(waits.late)} {verb(waits.late, 'has', 'have')} yet to reach "
        "rankwatch.init()",
        advice="Nothing, if its start is meant to take this long.",
        evidence={"seconds": age, "waiting_ranks": list(waits.waiting)},
    )


def _no_step(job: Job, age: float) -> tuple[str, int]:
    """The start of the summary ("no step for ..."), and the last step that every rank finished."""
    step = min(record.report.steps for record in job.rank_records)
    usual = usual_seconds(job)
    usually = f" (usually {duration(usual)})" if usual else ""
    return f"no step for {duration(age)}{usually}, " + (f"after step {step}" if step else "since the start"), step


def _culprit(record: RankRecord | None, seen: RankSnapshot | None, waits: WaitAnalysis, rank: int) -> Culprit:
    """Describe what a late rank is doing and where, from its report and its snapshot."""
    where = (seen.where if seen else None) or (record.report.where if record else None)
    if record is None:
        doing = "not yet at rankwatch.init()" + (f", but in {where}" if where else "")
        return Culprit(doing=doing, where=where, phase=Phase.STARTUP, advice="Check that it started, and read its log.")
    report, call = record.report, waits.calls.get(rank)
    self_report = (seen.self_report if seen else None) or SelfReport()
    notes, advice = [], None
    if self_report.handling is not None:
        notes.append(("raised", self_report.handling.error.partition("\n")[0] + f", at {self_report.handling.where}"))
        advice = "Mend that error. The rank is stuck in cleaning up after it."
    elif self_report.out_of_data and waits.waiting:
        notes.append(("data", f"its loader ran out after step {report.steps}, and its peers' didn't"))
        advice = "Give every rank the same number of batches, or train inside DDP's join()."
    dead = self_report.dead_thread
    if dead is not None:
        notes.append(dead_thread_row(dead))
    if seen and seen.retry_loop:
        notes.append(retry_row(seen.retry_loop))
        advice = advice or RETRY_ADVICE
    place = str(where) if where else report.phase.value
    if waits.cause is Cause.DEVICE:
        return stuck_device(call)
    if waits.cause is Cause.MISMATCH and call is not None:
        where = call.where or where
        doing = in_call(replace(call, where=where))
    elif report.state is RankState.FINISHED and not report.alive:
        doing = f"gone: it finished after step {report.steps}, and left the others behind"
    elif report.state is RankState.STOPPED:
        doing = f"stopped by a signal in {place}"
    else:
        doing = f"{'unable to exit, and ' if report.leaving else ''}blocked in {place}"
        doing += f", in {seen.within}" if seen and seen.within else ""
        doing += ", holding the GIL" if seen and seen.self_report is None and not report.leaving else ""
        if dead is not None and dead.is_awaited and self_report.handling is None:
            doing, where = f"{doing}, waiting for a thread that has died", dead.failure.where or where
            advice = "Mend that error, and have the thread pass its exceptions on to the loop that waits for it."
        if report.leaving and not waits.waiting:
            advice = advice or "End that thread or handler before the script does, or make the thread a daemon."
    return Culprit(doing=doing, where=where, phase=report.phase, notes=tuple(notes), advice=advice)
