"""`memory_pressure`: almost out of memory. There is one finding for each cause."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankwatch.base.text import plural, size
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.words import locate
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord

# Memory is low when less than this share of its limit is left. /dev/shm gets a wider margin since batches pass through
# it in bursts, and GPUs a narrower one since they are filled on purpose.
LOW_SHARE = {"host": 0.05, "shm": 0.10, "gpu": 0.03}
PLENTY_BYTES = 16 * 2**30  # This much is never low, even if it is only a few percent of a large node.
STILL_LOW_FACTOR = 1.5  # Raises the threshold while a finding is open, so that it doesn't flap.
CLEAR_SECONDS = 20.0  # Keeps the finding open while usage rises and falls with the steps.
MIN_RETRIES = 3  # Allocator retries. One or two follow any change of shapes, such as an evaluation.

_ADVICE = {
    "host": "Use fewer loader workers or a smaller prefetch_factor, or raise the job's memory limit.",
    "shm": "Enlarge it (Docker's --shm-size, or a memory-backed emptyDir), or use fewer loader workers.",
    "gpu": "Use a smaller batch or recompute activations, and look for other processes on that GPU.",
    "fragmentation": "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad the batches to fewer shapes.",
}


class _Shortage(NamedTuple):
    cause: str
    node: str
    rank: int | None  # None for memory that all of a node's ranks share.
    badness: float
    text: str
    evidence: dict[str, int]


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    earlier = {finding.cause: finding for finding in open_findings if finding.kind is Kind.MEMORY_PRESSURE}
    found = [*_on_nodes(job, earlier), *_on_gpus(job, earlier)]
    findings = []
    for cause in _ADVICE:
        if own := [shortage for shortage in found if shortage.cause == cause]:
            findings.append(_finding(job, own, earlier.get(cause)))
    return findings


def _is_low(cause: str, available: int, limit: int, earlier: dict[str | None, Finding]) -> bool:
    return available < min(LOW_SHARE[cause] * limit, PLENTY_BYTES) * (STILL_LOW_FACTOR if cause in earlier else 1)


def _shortage(cause: str, node: str, rank: int | None, what: str, available: int, limit: int) -> _Shortage:
    text = f"{what} has {size(available)} of {size(limit)} left"
    return _Shortage(cause, node, rank, -available / limit, text, {"available_bytes": available, "limit_bytes": limit})


def _on_nodes(job: Job, earlier: dict[str | None, Finding]) -> Iterator[_Shortage]:
    for node in job.nodes.values():
        name, memory = node.report.node, node.report.memory
        if memory is None or not node.is_fresh(job.now):
            continue
        for cause, what, available, limit in (
            ("host", name, memory.available_bytes, memory.limit_bytes),
            ("shm", f"/dev/shm on {name}", memory.shm_available_bytes, memory.shm_limit_bytes),
        ):
            if available is not None and limit and _is_low(cause, available, limit, earlier):
                yield _shortage(cause, name, None, what, available, limit)


def _on_gpus(job: Job, earlier: dict[str | None, Finding]) -> Iterator[_Shortage]:
    retries_needed = 1 if "fragmentation" in earlier else MIN_RETRIES
    for record in job.rank_records:
        if (memory := record.report.memory) is None:
            continue
        room = memory.gpu
        if room and room.limit_bytes and _is_low("gpu", room.available_bytes, room.limit_bytes, earlier):
            what = f"the GPU of rank {record.rank}"
            yield _shortage("gpu", record.node, record.rank, what, room.available_bytes, room.limit_bytes)
        elif memory.recent_retries >= retries_needed and (allocator := record.report.allocator):
            text = f"the allocator of rank {record.rank} keeps emptying its cache to find room"
            figures = {
                "retries": allocator.retries,
                "reserved_bytes": allocator.reserved_bytes,
                "peak_bytes": allocator.peak_bytes,
            }
            yield _Shortage("fragmentation", record.node, record.rank, memory.recent_retries, text, figures)


def _finding(job: Job, shortages: list[_Shortage], before: Finding | None) -> Finding:
    worst = max(shortages, key=lambda shortage: shortage.badness)
    ranks = tuple(shortage.rank for shortage in shortages if shortage.rank is not None)
    nodes = tuple(sorted({shortage.node for shortage in shortages}))
    others = len(ranks or nodes) - 1
    on_node = [record for record in job.rank_records if record.node == worst.node]
    details = (("culprit", locate(job, ranks)),) if ranks else _usage_details(on_node) if worst.cause == "host" else ()
    return Finding(
        kind=Kind.MEMORY_PRESSURE,
        severity=Severity.CRITICAL,
        ranks=ranks,
        nodes=nodes,
        cause=worst.cause,
        step=before.step if before else max((record.report.steps for record in on_node), default=None),
        summary=worst.text + (f"; likewise {plural(others, 'more rank' if ranks else 'more node')}" if others else ""),
        advice=_ADVICE[worst.cause],
        details=details,
        evidence=worst.evidence,
    )


def _usage_details(records: list[RankRecord]) -> tuple[tuple[str, str], ...]:
    """Detail rows on how much host memory these ranks and their loader workers hold."""
    own = {record.rank: record.report.trainer.memory_bytes for record in records if record.report.trainer}
    workers = {record.rank: record.report.workers.memory_bytes for record in records if record.report.workers}
    if not own:
        return ()
    most = max(own, key=lambda rank: own[rank] + workers.get(rank, 0))
    return (
        ("held", f"{size(sum(own.values()))} by its ranks, and {size(sum(workers.values()))} by their workers"),
        ("most", f"{size(own[most] + workers.get(most, 0))} by rank {most} and its workers"),
    )


DETECTOR = Detector(
    kinds={Kind.MEMORY_PRESSURE}, detect=detect, one_for_each_cause=True, clear_after_seconds=CLEAR_SECONDS
)
