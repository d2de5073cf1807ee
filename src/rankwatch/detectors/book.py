"""Runs the detectors, and keeps each finding from when it opens until it resolves."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from rankwatch.detectors import (
    duplicate_data,
    hang,
    imbalance,
    input_bound,
    lr_mismatch,
    nonfinite,
    not_measuring,
    repeated_epoch,
    slowdown,
    step_mismatch,
    straggler,
    throughput_mismatch,
    weight_divergence,
)
from rankwatch.detectors.job import Job
from rankwatch.detectors.sampling import Sampling
from rankwatch.schema.finding import Finding, Place, State

# A detector is given the open findings, and returns those that hold now.
Detector = Callable[[Job, Sequence[Finding]], list[Finding]]
DETECTORS: tuple[Detector, ...] = (
    hang.detect,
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
)
MAX_FINDINGS = 500  # Past this, the oldest resolved ones are forgotten.


@dataclass(frozen=True)
class Change:
    before: Finding | None
    after: Finding


class Book:
    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self._findings = {finding.id: finding for finding in findings}
        self.sampling = Sampling()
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
        job.ledger.note(unmatched)
        self.sampling.take(job)
        verdicts = [verdict for detect in DETECTORS for verdict in detect(job, unmatched)]
        changes = []
        for verdict in verdicts:
            if verdict.kind not in job.settings.ignore:
                before = next((finding for finding in unmatched if _is_same_fault(finding, verdict)), None)
                unmatched = [finding for finding in unmatched if finding is not before]
                finding = self._enter(job, verdict, before, wall_time)
                changes.append(Change(before, self.sampling.explain(job, finding)))
        changes[:0] = [
            Change(ended, replace(ended, state=State.RESOLVED, resolved_at=wall_time)) for ended in unmatched
        ]
        self._findings |= {change.after.id: change.after for change in changes}
        resolved = [finding.id for finding in self._findings.values() if finding.state is State.RESOLVED]
        for forgotten in resolved[: max(len(self._findings) - MAX_FINDINGS, 0)]:
            del self._findings[forgotten]
        self.sampling.tidy(job, self.open)
        return changes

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


def _is_same_fault(finding: Finding, verdict: Finding) -> bool:
    if finding.kind is not verdict.kind:
        return False
    return not finding.ranks or not verdict.ranks or not set(finding.ranks).isdisjoint(verdict.ranks)
