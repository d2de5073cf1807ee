"""Runs the detectors, and keeps each finding from when it opens until it resolves."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from rankwatch.detectors.consistency import (
    duplicate_data,
    lr_mismatch,
    nonfinite,
    repeated_epoch,
    setup_mismatch,
    step_mismatch,
    throughput_mismatch,
    weight_divergence,
)
from rankwatch.detectors.hardware import gpu_fault, gpu_shared, gpu_throttled, memory_leak, memory_pressure
from rankwatch.detectors.liveness import hang, node_lost, not_measuring, rank_lost
from rankwatch.detectors.speed import imbalance, input_bound, slowdown, straggler
from rankwatch.detectors.speed.sampling import Sampling
from rankwatch.schema.finding import Finding, Kind, Place, State
from rankwatch.state.job import Job

# A detector is given the open findings, and returns those that hold now.
Detector = Callable[[Job, Sequence[Finding]], list[Finding]]
DETECTORS: tuple[Detector, ...] = (
    hang.detect,
    rank_lost.detect,
    node_lost.detect,
    lr_mismatch.detect,
    nonfinite.detect,
    step_mismatch.detect,
    weight_divergence.detect,
    throughput_mismatch.detect,
    duplicate_data.detect,
    repeated_epoch.detect,
    not_measuring.detect,
    straggler.detect,
    slowdown.detect,
    imbalance.detect,
    input_bound.detect,
    setup_mismatch.detect,
    memory_leak.detect,
    memory_pressure.detect,
    gpu_throttled.detect,
    gpu_shared.detect,
    gpu_fault.detect,
)
# A large job runs the others in turns, since each of them visits every rank.
_URGENT = (hang.detect, rank_lost.detect, straggler.detect, slowdown.detect)
_ONE_FOR_EACH_CAUSE = (Kind.MEMORY_LEAK, Kind.MEMORY_PRESSURE, Kind.GPU_SHARED)
_CLEAR_AFTER_SECONDS = {
    Kind.MEMORY_PRESSURE: memory_pressure.CLEAR_SECONDS,
    Kind.GPU_THROTTLED: gpu_throttled.CLEAR_SECONDS,
}
MAX_FINDINGS = 500  # Past this, the oldest resolved ones are forgotten.


@dataclass(frozen=True)
class Change:
    before: Finding | None
    after: Finding


class Book:
    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self._findings = {finding.id: finding for finding in findings}
        self.sampling = Sampling()
        self._turns: dict[Detector, tuple[int, list[Finding]]] = {}  # Each one's last turn, and its verdicts then.
        self._was_deaf = False
        self._attempt: object = None
        self._found_at: dict[str, float] = {}  # When each open finding last held, on this hub's clock.
        self._numbers: Counter[str] = Counter()
        for finding in self._findings.values():
            kind, _, number = finding.id.rpartition("-")
            self._numbers[kind] = max(self._numbers[kind], int(number))

    @property
    def findings(self) -> list[Finding]:
        return list(self._findings.values())

    @property
    def open(self) -> list[Finding]:
        return [finding for finding in self._findings.values() if finding.state is State.OPEN]

    def judge(self, job: Job, wall_time: float) -> list[Change]:
        unmatched = self.open
        self.sampling.take(job)
        found = [verdict for verdict in self._detect(job, unmatched) if verdict.kind not in job.settings.ignore]
        job.check_results.note(verdict for verdict in found if not verdict.id)  # One with an id was only kept open.
        verdicts = gpu_throttled.fold(found)
        earlier, unmatched = _match(verdicts, unmatched)
        if job.unheard:  # Until a restarted hub has heard from everyone, no news is not good news.
            unmatched = []
        if len(verdicts) < len(found):
            unmatched = [gpu_throttled.supersede(finding) for finding in unmatched]
        unmatched = [finding for finding in unmatched if self._has_cleared(finding, job.now)]
        changes = [
            Change(before, self.sampling.explain(job, self._enter(job, verdict, before, wall_time)))
            for verdict, before in zip(verdicts, earlier, strict=True)
        ]
        changes[:0] = [
            Change(ended, replace(ended, state=State.RESOLVED, resolved_at=wall_time)) for ended in unmatched
        ]
        self._findings |= {change.after.id: change.after for change in changes}
        resolved = [finding.id for finding in self._findings.values() if finding.state is State.RESOLVED]
        for forgotten in resolved[: max(len(self._findings) - MAX_FINDINGS, 0)]:
            del self._findings[forgotten]
        self._found_at |= {change.after.id: job.now for change in changes}
        self._found_at = {own.id: self._found_at[own.id] for own in self.open if own.id in self._found_at}
        self.sampling.tidy(job, self.open)
        return changes

    def _has_cleared(self, finding: Finding, now: float) -> bool:
        seconds = now - self._found_at.setdefault(finding.id, now)
        return seconds >= _CLEAR_AFTER_SECONDS.get(finding.kind, 0.0) or bool(finding.evidence.get("superseded"))

    def _detect(self, job: Job, open_findings: list[Finding]) -> Iterator[Finding]:
        period = 0 if job.is_over else job.unhurried_seconds
        # What was judged in another attempt, or without some nodes, doesn't stand.
        if self._attempt is not job.attempt or (self._was_deaf and not job.unheard):
            self._turns.clear()
        self._attempt, self._was_deaf = job.attempt, bool(job.unheard)
        for place, detect in enumerate(DETECTORS):
            if not period or detect in _URGENT:
                self._turns.pop(detect, None)
                yield from detect(job, open_findings)
                continue
            turn = math.floor(job.now / period + place / len(DETECTORS))
            if detect not in self._turns or self._turns[detect][0] != turn:
                self._turns[detect] = turn, detect(job, open_findings)
            yield from self._turns[detect][1]

    def _enter(self, job: Job, verdict: Finding, before: Finding | None, wall_time: float) -> Finding:
        if before is None:
            self._numbers[verdict.kind.value] += 1
        fixed = {place.rank: place for place in before.places} if before else {}
        places = tuple(
            fixed.get(rank) or (job.ranks[rank].place if rank in job.ranks else Place(rank, None, None))
            for rank in verdict.ranks
        )
        return replace(
            verdict,
            id=before.id if before else f"{verdict.kind.value}-{self._numbers[verdict.kind.value]}",
            opened_at=before.opened_at if before else wall_time,
            places=places,
            nodes=verdict.nodes or tuple(sorted({place.node for place in places if place.node})),
        )


def _match(verdicts: list[Finding], findings: list[Finding]) -> tuple[list[Finding | None], list[Finding]]:
    """Each verdict's open finding, and the findings that are left. One with the same cause has the first claim."""
    earlier: list[Finding | None] = [None] * len(verdicts)
    left = {finding.id: finding for finding in findings}
    for exact in (True, False):
        for index, verdict in enumerate(verdicts):
            candidates = (finding for finding in left.values() if not exact or finding.cause == verdict.cause)
            if earlier[index] is None and (found := next((f for f in candidates if _is_same_fault(f, verdict)), None)):
                earlier[index] = left.pop(found.id)
    return earlier, list(left.values())


def _is_same_fault(finding: Finding, verdict: Finding) -> bool:
    if finding.kind is not verdict.kind:
        return False
    other_cause = bool(finding.cause and verdict.cause) and finding.cause != verdict.cause
    if other_cause and finding.kind in _ONE_FOR_EACH_CAUSE:
        return False
    if finding.ranks and verdict.ranks:
        return not set(finding.ranks).isdisjoint(verdict.ranks)
    if finding.nodes and verdict.nodes:
        return not other_cause and not set(finding.nodes).isdisjoint(verdict.nodes)
    return True  # One is about the whole job, and its cause or its culprits may become clearer.
