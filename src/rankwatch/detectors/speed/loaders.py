"""What the speed detectors know about the ranks' loaders: whether all are equally slow, and whether they lack cores.

A loader that is ahead has batches in its queue, so its rank hardly waits for data, though the loader is no faster than
the others. Times can't tell that from one slow loader. Only the share of time that the loaders work can.
"""

import numpy as np

from rankwatch.base.text import name_ranks, plural
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import Pinned
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord

MIN_ROWS, MIN_SECONDS = 8, 5.0  # The recent steps that show which ranks wait, and the pace.
# A rank that waits for data for this share of each of the last steps, beyond what others do, may soon be a straggler.
EARLY_SHARE, EARLY_ROWS, EARLY_SECONDS = 0.1, 2, 1.0
PINNED_ADVICE = (
    "Let the workers use more cores. They inherit their rank's CPU affinity, so look for taskset, sched_setaffinity, "
    "Slurm's --cpu-bind, OMP_PROC_BIND and KMP_AFFINITY, or widen it in worker_init_fn."
)


def look_ahead(job: Job) -> None:
    """Start to sample the loaders at the first sign of a slow one, so that a straggler isn't named any later."""
    step_times = job.step_times
    rows = step_times.rows_covering(EARLY_SECONDS, EARLY_ROWS)
    if len(step_times) >= rows and len(step_times.roles) == 1 and not job.peer_groups.infers:
        data = step_times.phase(Phase.DATA)[:, -rows:]
        if (data - data.min(axis=0)).min(axis=1).max() > EARLY_SHARE * step_times.seconds[-rows:].mean():
            are_equally_slow(job)


def are_equally_slow(job: Job) -> bool | None:
    """Whether the loader of the rank that waits least for data is as busy as that of the rank that waits most.

    This asks for stack samples of the two, and returns None until they are in.
    """
    step_times = job.step_times
    rows = step_times.rows_covering(MIN_SECONDS, MIN_ROWS)
    data = step_times.phase(Phase.DATA)[:, -rows:].mean(axis=1)
    most = int(data.argmax())
    members = next(members for members in step_times.roles.values() if most in members)
    least = int(members[np.where(members == most, np.inf, data[members]).argmin()])
    slow, peer = (job.ranks[int(step_times.ranks[index])] for index in (most, least))
    if most == least or not job.nodes or (shared_cores(job, slow.rank) and not _pinned(peer)):
        return False
    pace = float(np.mean(step_times.seconds[-rows:]))
    return job.attempt.loader_loads.are_equal(job.broker, job.now, slow, peer, pace)


def shared_cores(job: Job, rank: int) -> str | None:
    """Describes the workers that wait for the few cores to which this rank's are pinned, or None if they don't."""
    record = job.ranks[rank]
    if (pinned := _pinned(record)) is None:
        return None
    others = ((each.rank, _pinned(each)) for each in job.peer_groups.by_node[record.node])
    counts = {number: own.workers for number, own in others if own and own.cores == pinned.cores}
    if (count := sum(counts.values())) <= len(pinned.cores):
        return None
    return (
        f"{count} loader workers of {name_ranks(counts)} share {plural(len(pinned.cores), 'core')}: "
        f"their CPU affinity allows only {name_ranks(pinned.cores).replace('rank', 'core')}"
    )


def _pinned(record: RankRecord) -> Pinned | None:
    return record.report.workers.pinned if record.report.workers else None
