"""`descriptor_leak`: the open files of a rank, or of one of its children, grow steadily towards their limit."""

from collections.abc import Sequence

from rankwatch.base.text import amount, duration, name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.hardware.memory_leak import URGENT_WATCHED_SHARE
from rankwatch.detectors.words import locate
from rankwatch.schema.descriptors import OpenFiles
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.state.job import Job

# A data set that opens its shards one by one looks like a leak until it has them all. So growth is watched for this
# long and for this share of the time left, which is an hour if the limit is a day away.
MIN_SECONDS, MIN_WATCHED_SHARE = 40.0, 0.04
CLEAR_SECONDS = 30.0  # Long enough for a restarted agent to see the growth again.

_ADVICE = {
    "sockets": "Look for a client or a session that is made anew for each request and never closed.",
    "pipes": "Look for subprocesses, pools or loader iterators that are started again and again, and never closed.",
    "shared-memory tensors": "Each tensor that a loader worker sends holds a descriptor. Look for batches or labels "
    "that the loop keeps, and keep a .clone() instead.",
}
_OTHERWISE = "Look for what opens these and never closes them, such as mkstemp(), a log handler or a writer."


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.DESCRIPTOR_LEAK, open_findings)
    named = set(before.ranks if before else ())
    if any(not job.ranks[rank].report.alive for rank in named if rank in job.ranks):
        return UNDECIDED  # Keep it open, since the leak may be why they ended.
    leaks = {
        record.rank: files
        for record in job.rank_records
        if (files := record.report.open_files) and files.per_second > 0 and (_is_proven(files) or record.rank in named)
    }
    if not leaks:
        return []
    ranks = tuple(sorted(leaks))
    first = min(ranks, key=lambda rank: leaks[rank].seconds_left)
    files = leaks[first]
    is_child = files.pid != job.ranks[first].report.pid
    process = f"{'a child process of ' * is_child}rank {first}"
    kind = files.kind or "files"
    return [
        Finding(
            kind=Kind.DESCRIPTOR_LEAK,
            severity=Severity.WARNING,
            ranks=ranks,
            step=before.step if before else min(each.first_step for each in leaks.values()),
            summary=f"open {kind} pile up in {'a child process of ' * is_child}{name_ranks(ranks)}, "
            f"{_rate(files.per_second)}, and will reach the limit in {duration(files.seconds_left)}",
            advice=f"{_ADVICE.get(kind, _OTHERWISE)} A higher `ulimit -n` only puts the error off.",
            details=(
                ("culprit", locate(job, ranks)),
                ("open", f"{files.count:,} of {files.limit:,} descriptors, in {process} (pid {files.pid})"),
                *([("such as", files.example)] if files.example else ()),
            ),
            evidence=files.whole() | {"rank": first, "seconds_left": files.seconds_left},
        )
    ]


def _is_proven(files: OpenFiles) -> bool:
    left = files.seconds_left
    return files.seconds >= min(max(MIN_SECONDS, MIN_WATCHED_SHARE * left), URGENT_WATCHED_SHARE * left)


def _rate(per_second: float) -> str:
    return f"{amount(per_second)} a second" if per_second >= 1 else f"{amount(60 * per_second)} a minute"


DETECTOR = Detector(kinds={Kind.DESCRIPTOR_LEAK}, detect=detect, clear_after_seconds=CLEAR_SECONDS)
