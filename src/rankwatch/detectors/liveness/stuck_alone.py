"""Finds a rank of an inference job that is stuck while the job goes on, because no other rank waits for it."""

from rankwatch.detectors.liveness.hang_timeout import MIN_HANG_TIMEOUT_SECONDS, hang_timeout
from rankwatch.detectors.liveness.positions import who_waits
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord

# A rank in any other phase may have finished its batches, and be waiting for the others by some means of its own.
_IN_A_BATCH = (Phase.DATA, Phase.FORWARD, Phase.GENERATE, Phase.EVAL)


def stuck_alone(job: Job) -> list[RankRecord]:
    """The ranks that have been idle in the middle of a batch for the hang timeout.

    It is empty if the whole job has stopped and some ranks wait in a collective. That is an ordinary hang.
    """
    if not job.peer_groups.infers:
        return []
    alive = [record for record in job.rank_records if record.report.alive and record.report.steps]
    least = job.settings.hang_after or MIN_HANG_TIMEOUT_SECONDS
    if not (quiet := [record for record in alive if job.now - record.worked_at >= least]):
        return []
    limit, waiting = hang_timeout(job), set(who_waits(job, {}).waiting)
    if waiting and all(record.step_age(job.now) >= limit / 2 for record in alive):
        return []
    return [
        record
        for record in quiet
        if job.now - record.worked_at >= limit
        and record.rank not in waiting
        and (record.report.phase in _IN_A_BATCH or record.report.state is RankState.STOPPED)
    ]
