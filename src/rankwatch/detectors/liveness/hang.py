"""`hang` and `stall`: no rank has finished a step for too long.

It is a stall while the late ranks show signs of work, and a hang otherwise. A hang is first suspected from the ranks'
slots (the shared memory that each probe writes). The hub then asks the ranks for stacks and Flight Recorder state, and
those snapshots decide who is blamed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.liveness import outside_stop, rank_lost
from rankwatch.detectors.liveness.hang_timeout import MIN_HANG_TIMEOUT_SECONDS, hang_timeout
from rankwatch.detectors.liveness.live_hang_words import hang_alone, hang_of, late_start, stall_of
from rankwatch.detectors.liveness.positions import who_waits
from rankwatch.detectors.liveness.stuck_alone import stuck_alone
from rankwatch.detectors.liveness.waits import Cause, WaitAnalysis
from rankwatch.schema.finding import Finding, Kind
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.stack_request import RankSnapshot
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
        return hang_alone(job, alone, snapshots)
    age = min(record.step_age(job.now) for record in alive)
    stopped = tuple(record.rank for record in alive if record.report.state is RankState.STOPPED)
    limit = hang_timeout(job)
    if age < _min_hang_seconds(job, stopped=bool(stopped)):
        return None
    waits = who_waits(job, snapshots)
    if stopped and len(stopped) < len(alive):
        waiting = tuple(rank for rank in waits.waiting if rank not in stopped)
        missed = waits.missed if waits.late == stopped else frozenset()
        return hang_of(job, WaitAnalysis(Cause.STOPPED, stopped, waiting, waits.calls, missed), snapshots, age)
    waiting_records = [job.ranks[rank] for rank in waits.waiting]
    near_timeout = _near_timeout(waits, waiting_records)
    if age < limit:
        if not near_timeout or job.settings.hang_after:
            return None
        limit = age / 2  # The collective will time out before the hang timeout, so shorten ours.
    idle = {record.rank for record in records if job.now - record.worked_at >= limit}
    if all(record.report.leaving for record in alive):
        stuck = tuple(record.rank for record in alive if record.rank in idle and not record.info.interactive)
        return hang_of(job, WaitAnalysis(Cause.BLOCKED, stuck, ()), snapshots, age) if stuck else None
    past_training = (record.info.interactive or record.report.phase is Phase.EXIT for record in alive)
    done = len(alive) < len(records) or any(past_training)
    if done and not waits.waiting:  # Training is over and nobody waits, so a slow rank is no hang.
        return None
    suspects = [job.ranks[rank] for rank in waits.late if rank in job.ranks]
    if waits.late and not suspects:
        # The suspects have never reported, so they may be late or only unmonitored. They are known to be late only if
        # the others wait in `init_process_group`.
        all_in_init = all(record.report.waiting_in == _INIT_PROCESS_GROUP for record in waiting_records)
        if all_in_init and idle.issuperset(waits.waiting):
            seen = [snapshots.get(rank) for rank in waits.late]
            may_work = any(own.is_working if own else age < NO_AGENT_HANG_TIMEOUTS * limit for own in seen)
            return (
                late_start(job, waits, age) if asked is not None and may_work else hang_of(job, waits, snapshots, age)
            )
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
            return hang_of(job, replace(waits, late=late), snapshots, age)
        suspects = working
    elif near_timeout or idle >= {record.rank for record in suspects or alive}:
        return hang_of(job, replace(waits, cause=Cause.STOPPED) if stopped else waits, snapshots, age)
    return stall_of(job, suspects or alive, waiting_records, age)


def _after_timeout(job: Job) -> list[Finding]:
    """Report a hang after the fact, if a short collective timeout ended the job before the hang timeout did.

    The slots still show which rank the others waited for.
    """
    ends = rank_lost.abnormal_ends(job)
    settled = ends and (job.is_over or job.now - ends[0].heard_at >= rank_lost.SETTLE_SECONDS)
    if not settled or ends[0].kind is not ExitKind.TIMED_OUT or rank_lost.detect(job, ()) not in ([], UNDECIDED):
        return []
    waits = who_waits(job, {}, [end.rank for end in ends if end.kind in (ExitKind.TIMED_OUT, ExitKind.CUT_OFF)])
    finding = hang_of(job, waits, {}, max(ends[0].report.step_age_seconds - ends[0].ending.age_seconds, 0.0))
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


DETECTOR = Detector(kinds={Kind.HANG, Kind.STALL}, detect=detect, every_tick=True)
