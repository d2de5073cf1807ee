"""Keeps each finding, under one id, from when it opens until it resolves."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rankwatch.schema.finding import Finding, Place, State
from rankwatch.state.job import Job

MAX_FINDINGS = 500  # Past this, the oldest resolved ones are forgotten.


@dataclass(frozen=True)
class Change:
    before: Finding | None
    after: Finding


class FindingStore:
    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self._findings: dict[str, Finding] = {}
        self._numbers: Counter[str] = Counter()  # The highest number used in a finding's id, by kind.
        self.put(findings)

    @property
    def all(self) -> list[Finding]:
        return list(self._findings.values())

    @property
    def open(self) -> list[Finding]:
        return [finding for finding in self._findings.values() if finding.state is State.OPEN]

    def put(self, findings: Iterable[Finding]) -> None:
        """Add findings, or replace those with the same ids."""
        for finding in findings:
            self._findings[finding.id] = finding
            kind, _, number = finding.id.rpartition("-")
            self._numbers[kind] = max(self._numbers[kind], int(number))
        if (excess := len(self._findings) - MAX_FINDINGS) > 0:
            for finding in [finding for finding in self.all if finding.state is State.RESOLVED][:excess]:
                del self._findings[finding.id]

    def identify(self, job: Job, verdict: Finding, before: Finding | None, wall_time: float) -> Finding:
        """Give a detector's verdict the id, opening time and places of the finding that it continues, or new ones."""
        if before is None:
            self._numbers[verdict.kind.value] += 1
        known_places = {place.rank: place for place in before.places} if before else {}
        places = tuple(
            known_places.get(rank) or (job.ranks[rank].place if rank in job.ranks else Place(rank, None, None))
            for rank in verdict.ranks
        )
        return replace(
            verdict,
            id=before.id if before else f"{verdict.kind.value}-{self._numbers[verdict.kind.value]}",
            opened_at=before.opened_at if before else wall_time,
            places=places,
            nodes=verdict.nodes or tuple(sorted({place.node for place in places if place.node})),
        )


def match(verdicts: list[Finding], findings: list[Finding], *, by_cause: bool) -> list[Finding | None]:
    """For each verdict, the open finding that it continues, if any. One with the same cause is preferred."""
    earlier: list[Finding | None] = [None] * len(verdicts)
    unmatched = {finding.id: finding for finding in findings}
    for exact in (True, False):
        for index, verdict in enumerate(verdicts):
            candidates = (finding for finding in unmatched.values() if not exact or finding.cause == verdict.cause)
            same = (finding for finding in candidates if _is_same_fault(finding, verdict, by_cause))
            if earlier[index] is None and (found := next(same, None)):
                earlier[index] = unmatched.pop(found.id)
    return earlier


def _is_same_fault(finding: Finding, verdict: Finding, by_cause: bool) -> bool:
    """Whether a verdict is about the same fault as an open finding: the same kind, on overlapping ranks or nodes."""
    other_cause = bool(finding.cause and verdict.cause) and finding.cause != verdict.cause
    if finding.kind is not verdict.kind or (other_cause and by_cause):
        return False
    if finding.ranks and verdict.ranks:
        return not set(finding.ranks).isdisjoint(verdict.ranks)
    if finding.nodes and verdict.nodes:
        return not other_cause and not set(finding.nodes).isdisjoint(verdict.nodes)
    return True  # One of the two is about the whole job. Its cause or culprits may be found later.
