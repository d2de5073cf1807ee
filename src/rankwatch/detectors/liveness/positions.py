"""Works out which ranks of a live job wait for which, from their slots and snapshots."""

from collections.abc import Collection, Mapping
from weakref import WeakKeyDictionary

from rankwatch.detectors.liveness.waits import Position, WaitAnalysis, analyse_waits
from rankwatch.schema.rank import UNCOUNTED
from rankwatch.schema.stack_request import RankSnapshot, SelfReport
from rankwatch.state.job import Job

_NO_SELF_REPORT = SelfReport()
# Caches each job's last result, with snapshots and without, along with the change count and snapshots that it was
# computed from. Computing one takes 20 µs a rank, and the inputs don't change during a hang.
_cache: WeakKeyDictionary[Job, dict[bool, tuple[int, Mapping[int, RankSnapshot], WaitAnalysis]]] = WeakKeyDictionary()


def who_waits(job: Job, snapshots: Mapping[int, RankSnapshot], timed_out: Collection[int] = ()) -> WaitAnalysis:
    """Which ranks are late and which wait for them. Ranks in `timed_out` count as waiting in a collective."""
    if timed_out:
        return _analyse(job, snapshots, set(timed_out))
    cached = _cache.setdefault(job, {})
    last = cached.get(bool(snapshots))
    if last is None or last[0] != job.change_count or (snapshots and last[1] is not snapshots):
        last = cached[bool(snapshots)] = job.change_count, snapshots, _analyse(job, snapshots, ())
    return last[2]


def _analyse(job: Job, snapshots: Mapping[int, RankSnapshot], timed_out: Collection[int]) -> WaitAnalysis:
    uncounted = {
        group.key
        for record in job.rank_records
        if UNCOUNTED in record.report.sequences
        for group, count in zip(record.info.groups, record.report.sequences, strict=False)
        if count == UNCOUNTED
    }
    positions, sizes = [], {}
    for record in job.rank_records:
        rank, report, groups = record.rank, record.report, record.info.groups
        self_report = (snapshots[rank].self_report if rank in snapshots else None) or _NO_SELF_REPORT
        enqueued = {g.key: count for g, count in zip(groups, report.sequences, strict=False) if g.key not in uncounted}
        for group in groups:
            sizes[group.key] = group.size
        positions.append(
            Position(
                rank=rank,
                enqueued=enqueued,
                flight=self_report.flight,
                waiting_in=report.waiting_in or ("a collective" if rank in timed_out else None),
                device_waits=self_report.device_waits,
                out_of_data=self_report.out_of_data,
            )
        )
    return analyse_waits(positions, sizes, [rank for rank in range(job.world_size) if rank not in job.ranks])
