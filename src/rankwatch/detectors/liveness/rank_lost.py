"""`rank_lost`: finds the rank that failed first.

The first rank to exit is often only a victim, so how each rank ended counts for more than when.
"""

import signal
from collections.abc import Sequence

from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.liveness import cuda_errors, outside_stop
from rankwatch.detectors.liveness.endings import explain_ending, failure_signature
from rankwatch.detectors.words import MAX_ERROR_SHOWN, first_line, line_row, verb
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.phases import Phase
from rankwatch.state.job import Job
from rankwatch.state.rank_exit import ExitKind, RankExit

SETTLE_SECONDS = 1.0  # Wait this long after the first exit, for the other nodes' reports. Agents send exits at once.
CLEANUP_AFTER_SECONDS = 2.0  # A SIGKILL this long after the first exit is the launcher cleaning up.
TIE_SECONDS = 0.05  # Ends this close together can't be put in order.


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    known = [finding for finding in open_findings if finding.kind is Kind.RANK_LOST]
    if not job.rank_exits:  # A restarted hub has yet to hear from the ranks.
        not_back = (not record.is_fresh(job.now) or not record.report.steps for record in job.rank_records)
        return UNDECIDED if known and any(not_back) else []
    ends = abnormal_ends(job)
    if not ends or any(end.in_hang for end in ends):
        return []
    if job.now - ends[0].heard_at < SETTLE_SECONDS and not job.is_over:
        return UNDECIDED
    return judge_ends(job, ends, known)


def judge_ends(job: Job, ends: list[RankExit], known: list[Finding]) -> list[Finding]:
    """The findings for these abnormal exits. Returns the open ones, `known`, if it is too early to decide."""
    # After a restart the exits belong to the previous attempt, whose ranks are in `job.absent`. Those on a dead node
    # never reported an exit, so they still look alive.
    peers = (
        job.rank_records
        if job.attempt.rank_exits
        else [*job.rank_records, *(record for record in job.absent.values() if record.report.alive)]
    )
    all_heard = all(record.seen_at >= ends[0].at or record.rank in job.rank_exits for record in peers)
    culprits = _own_failures(ends, all_heard=all_heard)
    if (sent := outside_stop.job_signal(job, ends)) and (sent == signal.SIGKILL or not culprits):
        return []
    if culprits := culprits or _silent_exits(job, ends):
        others = [end for end in outside_stop.killed_with(job, culprits[0], ends) if end not in culprits]
        return [_finding(job, culprits + others)]
    all_known = all_heard and (len(job.rank_records) == job.world_size or job.is_over)
    return [_connection_lost(ends)] if ends[0].kind is ExitKind.CUT_OFF and all_known else known


def abnormal_ends(job: Job) -> list[RankExit]:
    """The exits of ranks that didn't finish normally, earliest first."""
    return sorted((end for end in job.rank_exits.values() if end.kind is not ExitKind.FINISHED), key=lambda end: end.at)


def _own_failures(ends: list[RankExit], *, all_heard: bool) -> list[RankExit]:
    """The first rank that failed for a reason of its own, and all that failed in the same way."""
    first = ends[0]

    def is_own_failure(end: RankExit) -> bool:
        if end.ending.signal == signal.SIGABRT and not end.ending.failure and not all_heard:
            return False  # NCCL aborts a rank whose peer's node has died.
        is_during_cleanup = end.at - first.at > CLEANUP_AFTER_SECONDS
        killed = end.ending.signal == signal.SIGKILL and not end.ending.failure and not end.ending.oom_killed
        return not (is_during_cleanup and (killed or first.kind in (ExitKind.STOPPED, ExitKind.TIMED_OUT)))

    failed = [end for end in ends if end.kind is ExitKind.FAILED and is_own_failure(end)]
    return [end for end in failed if failure_signature(end.ending) == failure_signature(failed[0].ending)]


def _silent_exits(job: Job, ends: list[RankExit]) -> list[RankExit]:
    """The ranks that exited early with no error of their own, as shown by their peers' broken connections."""
    cut_off = [end for end in ends if end.kind is ExitKind.CUT_OFF]
    killed = [end for end in ends if end.kind in (ExitKind.VANISHED, ExitKind.STOPPED) and not end.ending.failure]
    first = killed[0] if killed and killed[0].at <= ends[0].at + TIE_SECONDS else None
    if first is not None and not first.ending.asked_to_stop:
        # A launcher or scheduler stops all of a node's ranks together. So if a rank on the same node lived to see its
        # connection break, this one was killed alone.
        noticed = any(end.agent == first.agent for end in cut_off)
        alone = all(end.at - first.at > TIE_SECONDS for end in killed[1:])
        if noticed or (alone and first.kind is ExitKind.VANISHED):
            return [first]
    if ends[0].kind is not ExitKind.CUT_OFF:
        return []
    gone = [end for end in job.rank_exits.values() if end.kind in (ExitKind.FINISHED, ExitKind.STOPPED)]
    early = [end for end in gone if end.report.phase is Phase.EXIT and not end.ending.asked_to_stop]
    # Prefer ranks with no exception: a peer may catch its connection error and then exit cleanly.
    return [end for end in early if not end.ending.failure] or early[:1]


def _finding(job: Job, culprits: list[RankExit]) -> Finding:
    first, ranks = culprits[0], tuple(sorted(end.rank for end in culprits))
    report, failure = first.report, first.ending.failure
    cause, what, advice = _explain(first)
    place = [first.node, *[f"GPU {report.gpu}"] * (report.gpu is not None), f"pid {report.pid}"]
    who = f"rank {first.rank} ({', '.join(place)})"
    details = [("culprit", who + (f", the first of {name_ranks(ranks)}" if len(ranks) > 1 else ""))]
    where = failure.where if failure else report.where
    if failure is not None:
        details.append(("error", first_line(failure.error)))
        if failure.origin:
            details.append(("after", first_line(failure.origin)))
    if where is not None:
        details.append(line_row(where))
    if failure is not None and (explained := cuda_errors.explain(failure.error)):
        advice = explained
        details += [("gpu", cuda_errors.readings(first.gpu))] if first.gpu else []
    if victims := [end for end in abnormal_ends(job) if end.rank not in ranks]:
        details.append(("victims", f"{plural(len(victims), 'other rank')} ended because of it"))
    when = f"after step {report.steps}" if report.steps else "before the first step"
    during = "" if failure or cause == "exit" else f" in {report.waiting_in or report.phase.value},"
    return Finding(
        kind=Kind.RANK_LOST,
        severity=Severity.CRITICAL,
        ranks=ranks,
        nodes=tuple(sorted({end.node for end in culprits})),
        phase=None if failure else report.phase,
        cause=cause,
        step=report.steps,
        where=where,
        summary=f"{name_ranks(ranks)} {what.replace('was ', verb(ranks, 'was ', 'were '))}{during} {when}",
        advice=advice,
        details=tuple(details),
        evidence={
            "error": failure.error if failure else None,
            "frames": failure.frames if failure else (),
            "signal": first.ending.signal,
            "status": first.ending.status,
            "gpu": first.gpu and first.gpu.whole(),
        },
    )


def _explain(end: RankExit) -> tuple[str, str, str]:
    at_exit = end.report.phase is Phase.EXIT
    left_early = end.kind is ExitKind.FINISHED or (end.kind is ExitKind.STOPPED and at_exit)
    return explain_ending(end.ending, left_early=left_early, vanished=end.kind is ExitKind.VANISHED, at_exit=at_exit)


def _connection_lost(ends: list[RankExit]) -> Finding:
    """The finding for ranks that lost their connections with no culprit in sight."""
    first = ends[0]
    assert first.ending.failure is not None
    return Finding(
        kind=Kind.RANK_LOST,
        severity=Severity.CRITICAL,
        cause="exception",
        step=first.report.steps,
        summary="ranks lost their connections, and none is seen to have failed first",
        advice="Suspect the network, a node that has left the job, or a rank that never reached rankwatch.init().",
        details=(("error", f"rank {first.rank}: {first.ending.failure.error[:MAX_ERROR_SHOWN]}"),),
    )


DETECTOR = Detector(kinds={Kind.RANK_LOST}, detect=detect, every_tick=True)
