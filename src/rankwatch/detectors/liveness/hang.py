"""`hang` and `stall`: no rank has finished a step for too long.

It is a stall while the late ranks show signs of work, and a hang otherwise. A hang is first suspected from the ranks'
slots (the shared memory that each probe writes). The hub then asks the ranks for stacks and Flight Recorder state, and
those snapshots decide who is blamed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rankwatch.base.text import duration, name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.liveness import outside_stop, rank_lost
from rankwatch.detectors.liveness.hang_timeout import MIN_HANG_TIMEOUT_SECONDS, hang_timeout, usual_seconds
from rankwatch.detectors.liveness.hang_words import (
    RETRY_ADVICE,
    Culprit,
    dead_thread_row,
    hang_finding,
    in_call,
    retry_row,
    stuck_device,
)
from rankwatch.detectors.liveness.positions import who_waits
from rankwatch.detectors.liveness.ras import with_ras
from rankwatch.detectors.liveness.stuck_alone import stuck_alone
from rankwatch.detectors.liveness.waits import Cause, WaitAnalysis
from rankwatch.detectors.words import locate, verb
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.stack_request import RankSnapshot, SelfReport
from rankwatch.state.job import Job
from rankwatch.state.rank_exit import ExitKind
from rankwatch.state.rank_record import RankRecord

STOPPED_SECONDS = 3.0  # A rank stopped by a signal for this long is a hang. Profilers and debuggers stop one for less.
# A stall becomes a hang at this share of the collective's timeout, while the job can still be inspected.
TIMEOUT_SHARE = 0.8
# How many hang timeouts to wait for a rank whose node has no agent yet. It may only be downloading.
NO_AGENT_HANG_TIMEOUTS = 5
_INIT_PROCESS_GROUP = "init_process_group"


@dataclass(frozen=True)
class HangSuspicion:
    # A hash of the job's progress. If the job moves and hangs again, it changes, and the ranks are asked again.
    reached: int
    # False if a rank is stopped by a signal: its peers may be capturing a CUDA graph, which a device query breaks.
    ask_devices: bool


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    known = [finding for finding in open_findings if finding.kind in (Kind.HANG, Kind.STALL)]
    if not known and not job.rank_exits and _has_just_stepped(job):
        return []
    hangs = [finding for finding in known if finding.kind is Kind.HANG]
    # A failed rank doesn't resolve a hang.
    if any(record.report.state is RankState.FAILED for record in job.rank_records):
        return hangs or _after_timeout(job)
    if hangs and outside_stop.present_ends(job):  # Neither does a clean exit from a SIGTERM handler.
        return hangs
    if not _all_reporting(job):  # With an agent silent, a hang can be neither found nor resolved.
        return UNDECIDED
    pending = job.attempt.awaits_snapshots
    found = None if pending and not _has_stopped_rank(job) else _judge(job, job.attempt.snapshots)
    if pending and not (found and found.cause == Cause.STOPPED):
        return UNDECIDED  # Without the snapshots, a rank that only waits could be blamed.
    if hangs and not (found and found.kind is Kind.HANG) and _is_shutting_down(job, hangs[0]):
        return hangs
    if found and not known and 2 * found.evidence.get("idle_seconds", 0) > found.evidence["seconds"]:
        return []  # The rank has been idle for most of the wait, so report no stall: a hang will follow.
    return [found] if found else []


def suspicion(job: Job) -> HangSuspicion | None:
    """A suspicion if the slots alone make the job look hung. The hub then asks the ranks for snapshots."""
    if _has_just_stepped(job):
        return None
    failed = any(record.report.state is RankState.FAILED for record in job.rank_records)
    found = _judge(job, None) if _all_reporting(job) and not failed else None
    if found is None or found.kind is not Kind.HANG:
        return None
    alone = stuck_alone(job)
    reached = tuple(
        (record.report.pid, record.report.state, record.report.steps, record.report.sequences)
        for record in alone or job.rank_records
    )
    # A rank that hasn't called `init()` has no slot, and only a stack request shows its progress. So repeat the request
    # periodically.
    period = job.now // MIN_HANG_TIMEOUT_SECONDS if len(job.rank_records) < job.world_size else None
    return HangSuspicion(hash((reached, period)), ask_devices=found.cause != Cause.STOPPED and not alone)


def _has_just_stepped(job: Job) -> bool:
    """Whether any rank stepped recently, and none is stuck alone. Checks nodes, not ranks, for speed."""
    age = job.now - max([node.stepped_at for node in job.nodes.values()], default=-math.inf)
    return age < _min_hang_seconds(job, stopped=_has_stopped_rank(job)) and not stuck_alone(job)


def _is_shutting_down(job: Job, hang: Finding) -> bool:
    """Whether a rank is exiting with no step made since the hang. Its exit status will show if the job recovered."""
    stepped = hang.step is not None and min(record.report.steps for record in job.rank_records) > hang.step
    return not stepped and any(record.report.alive and record.report.leaving for record in job.rank_records)


def _has_stopped_rank(job: Job) -> bool:
    return any(node.has_stopped_rank for node in job.nodes.values())


def _min_hang_seconds(job: Job, *, stopped: bool) -> float:
    """The shortest time without a step that could be a hang."""
    return STOPPED_SECONDS if stopped else job.settings.hang_after or MIN_HANG_TIMEOUT_SECONDS


def _all_reporting(job: Job) -> bool:
    """Whether every live rank's agent has reported recently."""
    return bool(job.nodes) and all(record.is_fresh(job.now) for record in job.rank_records)


def _judge(job: Job, asked: Mapping[int, RankSnapshot] | None) -> Finding | None:
    """The hang or stall that the job is in, if any.

    `asked` holds the ranks' snapshots, or is None to use slots alone.
    """
    records, snapshots = job.rank_records, asked or {}
    alive = [record for record in records if record.report.alive]
    if not alive:
        return None
    if alone := stuck_alone(job):
        return _hang_alone(job, alone, snapshots)
    age = min(record.step_age(job.now) for record in alive)
    stopped = tuple(record.rank for record in alive if record.report.state is RankState.STOPPED)
    limit = hang_timeout(job)
    if age < _min_hang_seconds(job, stopped=bool(stopped)):
        return None
    waits = who_waits(job, snapshots)
    if stopped and len(stopped) < len(alive):
        waiting = tuple(rank for rank in waits.waiting if rank not in stopped)
        missed = waits.missed if waits.late == stopped else frozenset()
        return _hang(job, WaitAnalysis(Cause.STOPPED, stopped, waiting, waits.calls, missed), snapshots, age)
    waiting_records = [job.ranks[rank] for rank in waits.waiting]
    near_timeout = _near_timeout(waits, waiting_records)
    if age < limit:
        if not near_timeout or job.settings.hang_after:
            return None
        limit = age / 2  # The collective will time out before the hang timeout, so shorten ours.
    idle = {record.rank for record in records if job.now - record.worked_at >= limit}
    if all(record.report.leaving for record in alive):
        stuck = tuple(record.rank for record in alive if record.rank in idle and not record.info.interactive)
        return _hang(job, WaitAnalysis(Cause.BLOCKED, stuck, ()), snapshots, age) if stuck else None
    past_training = (record.info.interactive or record.report.phase is Phase.EXIT for record in alive)
    done = len(alive) < len(records) or any(past_training)
    if done and not waits.waiting:  # Training is over and nobody waits, so a slow rank is no hang.
        return None
    suspects = [job.ranks[rank] for rank in waits.late if rank in job.ranks]
    if waits.late and not suspects:
        # The suspects have never reported, so they may be late or only unmonitored. They are known to be late only if
        # the others wait in `init_process_group`.
        if all(record.report.waiting_in == _INIT_PROCESS_GROUP for record in waiting_records) and idle >= set(
            waits.waiting
        ):
            seen = [snapshots.get(rank) for rank in waits.late]
            may_work = any(own.is_working if own else age < NO_AGENT_HANG_TIMEOUTS * limit for own in seen)
            return _late_start(job, waits, age) if asked is not None and may_work else _hang(job, waits, snapshots, age)
        if not near_timeout:
            return None
        waits = WaitAnalysis(Cause.TRANSPORT, (), waits.waiting, waits.calls)
    working = [record for record in suspects if record.rank not in idle]
    if waits.cause is Cause.BLOCKED and waits.waiting:
        # An idle rank on the same node as a working one probably waits on a file lock for that rank's download or
        # build.
        busy_nodes = {record.agent for record in working}
        stuck = tuple(record.rank for record in suspects if record.agent not in busy_nodes)
        if late := stuck or tuple(record.rank for record in working if near_timeout):
            return _hang(job, replace(waits, late=late), snapshots, age)
        suspects = working
    elif near_timeout or idle >= {record.rank for record in suspects or alive}:
        return _hang(job, replace(waits, cause=Cause.STOPPED) if stopped else waits, snapshots, age)
    return _stall(job, suspects or alive, waiting_records, age)


def _after_timeout(job: Job) -> list[Finding]:
    """Report a hang after the fact, if a short collective timeout ended the job before the hang timeout did.

    The slots still show which rank the others waited for.
    """
    ends = rank_lost.abnormal_ends(job)
    settled = ends and (job.is_over or job.now - ends[0].heard_at >= rank_lost.SETTLE_SECONDS)
    if not settled or ends[0].kind is not ExitKind.TIMED_OUT or rank_lost.detect(job, ()) not in ([], UNDECIDED):
        return []
    waits = who_waits(job, {}, [end.rank for end in ends if end.kind in (ExitKind.TIMED_OUT, ExitKind.CUT_OFF)])
    finding = _hang(job, waits, {}, max(ends[0].report.step_age_seconds - ends[0].ending.age_seconds, 0.0))
    return [replace(finding, summary=f"{finding.summary}, and then a collective timed out")]


def _near_timeout(waits: WaitAnalysis, waiting: list[RankRecord]) -> bool:
    """Whether the waiting ranks are close to their process group's timeout.

    A wait outside any group, such as for the store, has no known timeout.
    """
    awaited = {call.group for call in waits.calls.values()}
    groups = [
        group
        for record in waiting
        for group in record.info.groups
        if group.key in awaited or (not awaited and record.report.waiting_in in ("send", "recv"))
    ]
    timeouts = [group.timeout_seconds for group in groups if group.timeout_seconds]
    return bool(timeouts) and max(record.report.mark_age_seconds for record in waiting) >= TIMEOUT_SHARE * min(timeouts)


def _no_step(job: Job, age: float) -> tuple[str, int]:
    """The start of the summary ("no step for ..."), and the last step that every rank finished."""
    step = min(record.report.steps for record in job.rank_records)
    usual = usual_seconds(job)
    usually = f" (usually {duration(usual)})" if usual else ""
    return f"no step for {duration(age)}{usually}, " + (f"after step {step}" if step else "since the start"), step


def _hang(job: Job, waits: WaitAnalysis, snapshots: Mapping[int, RankSnapshot], age: float) -> Finding:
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


def _hang_alone(job: Job, stuck: list[RankRecord], snapshots: Mapping[int, RankSnapshot]) -> Finding:
    """The hang of ranks that no other rank waits for."""
    is_stopped = all(record.report.state is RankState.STOPPED for record in stuck)
    waits = WaitAnalysis(Cause.STOPPED if is_stopped else Cause.BLOCKED, tuple(record.rank for record in stuck), ())
    age, step = min(record.step_age(job.now) for record in stuck), min(record.report.steps for record in stuck)
    summary = f"no step on {name_ranks(waits.late)} for {duration(age)}, after step {step}"
    finding = replace(_hang(job, waits, snapshots, age), summary=summary, step=step)
    return (
        finding if is_stopped else replace(finding, advice="See what it is waiting for. The job can't end without it.")
    )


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


def _stall(job: Job, late: list[RankRecord], waiting: list[RankRecord], age: float) -> Finding:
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


def _late_start(job: Job, waits: WaitAnalysis, age: float) -> Finding:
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


DETECTOR = Detector(kinds={Kind.HANG, Kind.STALL}, detect=detect, every_tick=True)
