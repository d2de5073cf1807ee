"""`RANKWATCH_ABORT_AFTER`: ends the ranks of a job that stays hung, so that its launcher can start them again."""

from rankwatch.base.process import ProcessId
from rankwatch.base.text import duration
from rankwatch.detectors.liveness.hang_timeout import hang_timeout
from rankwatch.schema.finding import Finding, Kind
from rankwatch.schema.rank import RankState
from rankwatch.schema.requests import KillRanks
from rankwatch.state.job import Job
from rankwatch.state.rank_record import FRESH_SECONDS, Process

HANG_IGNORED = "RANKWATCH_ABORT_AFTER won't end a hung job, since RANKWATCH_IGNORE includes hang."
KILL_SECONDS = 600.0  # How long to keep asking an unreachable agent. By then NCCL's timeout has ended its ranks.
EVIDENCE_SECONDS = 10.0  # The longest that an abort waits for stacks, and for a slow disk.


class Abort:
    def __init__(self, after_seconds: float | None) -> None:
        self._after_seconds = after_seconds
        self._since: float | None = None
        # Kept by process, so that the next attempt's ranks are not mistaken for them.
        self._killed: set[Process] = set()

    def consider(self, job: Job, hang: Finding | None, *, evidence_is_saved: bool) -> str | None:
        """Kill the ranks if the hang has lasted long enough. If so, returns a line for the console."""
        if hang is None or self._after_seconds is None:
            self._since = None
            return None
        ranks = {record.process for record in job.rank_records if record.report.alive}
        if not ranks or ranks & self._killed or _should_hold_off(job, hang):
            self._since = None
            return None
        if self._since is None:
            self._since = job.now
            return None
        if job.now - self._since < self._after_seconds + (0.0 if evidence_is_saved else EVIDENCE_SECONDS):
            return None
        self._killed = ranks
        _kill(job, ranks)
        exclude = f" If it recurs there, exclude {', '.join(hang.nodes)}." if hang.nodes else ""
        return (
            f"ABORT: {hang.id} has been open for {duration(job.now - self._since)}, so all ranks are killed.{exclude}"
        )


def stuck_exit(job: Job, open_findings: list[Finding]) -> Finding | None:
    """The `rank_lost` of a rank that has raised and can't exit. It keeps the launcher waiting, as a hang does."""
    if not job.rank_exits:
        return None
    limit = hang_timeout(job)
    quiet = {each.rank for each in job.rank_records if each.report.alive and each.report.mark_age_seconds >= limit}
    return next((each for each in open_findings if each.kind is Kind.RANK_LOST and quiet & {*each.ranks}), None)


def _kill(job: Job, ranks: set[Process]) -> None:
    by_agent: dict[str, list[ProcessId]] = {}
    for agent, pid, started_ticks in sorted(ranks):
        by_agent.setdefault(agent, []).append(ProcessId(pid, started_ticks))
    for agent, processes in by_agent.items():
        job.broker.ask([agent], KillRanks(processes=tuple(processes)), expires_seconds=KILL_SECONDS)


def _should_hold_off(job: Job, hang: Finding) -> bool:
    """Whether to hold off: the finding may be stale, its culprit may be working, or the job may be ending already."""
    if hang.kind.value in job.attempt.broken_detectors:  # Its finding stays open even if the job recovers.
        return True
    culprits = [job.ranks[rank].report for rank in hang.ranks if rank in job.ranks]
    return any(
        not record.is_fresh(job.now) or (record.report.state is RankState.FAILED and not record.report.alive)
        for record in job.rank_records
    ) or any(
        own.alive and own.state is not RankState.STOPPED and (own.working or own.mark_age_seconds < FRESH_SECONDS)
        for own in culprits
    )
