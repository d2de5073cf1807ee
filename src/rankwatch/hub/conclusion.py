"""Decides when a job is over, and how it ended."""

import signal

from msgspec import structs

from rankwatch.detectors.liveness import outside_stop, rank_lost
from rankwatch.schema.ending import signal_name
from rankwatch.schema.finding import Finding, Kind, first_of
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import LAST_REPORT_SECONDS, NodeReport
from rankwatch.schema.status import JobEnding, JobPhase, Outcome
from rankwatch.state.job import Job
from rankwatch.state.rank_exit import ExitKind

OTHER_NODES_SECONDS = 3.0  # After rank 0's node has ended, how long the summary waits for the others.
CONSOLE_GONE_SECONDS = 2.0  # An ended node's agent reports many times a second, so this silence means it exited.


class EndWatch:
    """Follows the node that has rank 0, whose console shows the hub's lines, and tells when the job is over."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._first_ended_at: float | None = None
        self._first_heard_at = 0.0
        self._ends_job = False

    def is_console(self, report: NodeReport, now: float) -> bool:
        """Whether this report's agent should print the hub's lines.

        That is the agent of rank 0's node. After that node has left, and until another has rank 0, any agent may.
        """
        first = self._job.ranks.get(0)
        if report.has_console and (first is None or first.agent == report.agent):
            self._first_ended_at = (self._first_ended_at or now) if report.ended else None
            self._first_heard_at, self._ends_job = now, report.ends_job
            return True
        if self._first_ended_at is None:
            return False
        may_have_left = now - self._first_ended_at > LAST_REPORT_SECONDS - CONSOLE_GONE_SECONDS
        return now - self._first_heard_at > CONSOLE_GONE_SECONDS or (report.ended and may_have_left)

    def is_over(self, now: float) -> bool:
        """Whether no rank is left, and none will be restarted."""
        job = self._job
        all_heard = len(job.rank_records) + len(job.absent) >= job.world_size
        if all_heard and job.nodes and all(node.report.ended for node in job.nodes.values()):
            return True
        if self._first_ended_at is None or now - self._first_ended_at <= OTHER_NODES_SECONDS:
            return False
        return self._ends_job or not any(node.is_fresh(now) and not node.report.ended for node in job.nodes.values())

    def has_finished(self) -> bool:
        """Whether every rank has exited cleanly. Their launchers may still be running."""
        job = self._job
        gone = len(job.rank_records) == job.world_size and not any(record.report.alive for record in job.rank_records)
        return gone and job.phase is JobPhase.FINISHED


def mark_ranks_gone(job: Job) -> None:
    """Mark every live rank as exited. Use it when ranks died together with their agent, so nobody reported it."""
    for record in job.rank_records:
        if record.report.alive:
            state = RankState.FINISHED if record.report.state is RankState.FINISHED else RankState.FAILED
            record.report = structs.replace(record.report, alive=False, state=state)


def current_hang(job: Job, open_findings: list[Finding]) -> Finding | None:
    """The open hang, unless the job has trained on and the finding is open only because its detector is off."""
    hang = first_of(Kind.HANG, open_findings)
    if hang is None or hang.kind.value not in job.attempt.broken_detectors:
        return hang
    return None if all(record.report.steps > (hang.step or 0) for record in job.rank_records) else hang


def ending_of(job: Job, open_findings: list[Finding], wall_time: float, received: int | None) -> JobEnding | None:
    """How and when the job ended, or None if unknown. `received` is a recent stop signal to the hub's own process."""
    ends = outside_stop.present_ends(job)
    kinds = {finding.kind for finding in open_findings}
    is_hung = current_hang(job, open_findings) is not None
    at = wall_time - (job.now - ends[0].at) if ends else wall_time

    def ending(outcome: Outcome, number: int | None = None) -> JobEnding:
        return JobEnding(outcome=outcome, signal=signal_name(number) if number else None, at=at)

    if not ends:
        if is_hung:
            return ending(Outcome.HUNG, received)
        if job.phase is JobPhase.FINISHED:
            obeyed = outside_stop.obeyed_signal(job)
            return ending(Outcome.CANCELLED if obeyed else Outcome.FINISHED, obeyed)
        if Kind.NODE_LOST in kinds:
            return ending(Outcome.FAILED)
        return ending(Outcome.CANCELLED, received) if received else None
    first, sent = ends[0], outside_stop.job_signal(job, ends)
    stopped_by = sent or (first.stop_signal or received if first.kind is ExitKind.STOPPED else None)
    if is_hung:
        killed = first.ending.signal == signal.SIGKILL and not first.ending.failure
        return ending(Outcome.HUNG, stopped_by or (signal.SIGKILL if killed else None))
    # Ask the detector and not the open findings: `rank_lost` may be ignored, or be open from an earlier attempt.
    for lost in rank_lost.judge_ends(job, ends, []):
        return ending(Outcome.FAILED, lost.evidence.get("signal") if lost.cause in ("signal", "oom") else None)
    if sent or (first.kind in (ExitKind.STOPPED, ExitKind.VANISHED) and Kind.NODE_LOST not in kinds):
        return ending(Outcome.CANCELLED, stopped_by or next(filter(None, (end.stop_signal for end in ends)), None))
    return ending(Outcome.FAILED)
