"""Finds the source line of a finding about speed, from stack samples.

The suspect is compared with a healthy peer. Where it has none, it is compared with a sample of its own past.
"""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from rankwatch.base.frames import Frame
from rankwatch.schema.finding import Finding, Severity
from rankwatch.schema.phases import Phase
from rankwatch.schema.requests import Line, SampleStacks, StackSamples
from rankwatch.state.job import Job

MIN_SECONDS, MAX_SECONDS = 2, 120  # Of one round, which covers at least two steps.
LATE_SECONDS = 30.0  # How long an answer may take after its round. py-spy is slow to start on a busy node.
MAX_ROUNDS = 5  # Each is twice as long as the last, and adds to its samples.
SIGMAS = 3.0
MIN_EXPLAINED = 0.25  # A line must account for this much of the excess.
ONLY_LINE_SHARE = 0.9  # A line with this much of its phase is the place, even where the peer waits in the same line.
PAST_AFTER_SECONDS, PAST_EVERY_SECONDS = 2.0, 600.0
MAX_PAST_RANKS = 16
# Lines that may block until the device has caught up.
_READS_BACK = re.compile(
    r"\.(item|cpu|tolist|numpy|nonzero|unique)\(|synchronize\(|\b(float|int|bool|print)\(|^(if|assert) "
)
ON_DEVICE = ("line", "none: the time is on the device, and the host only waits for it")
_LINE_LABELS = ("line", "")  # Of the details that give the line's place and its source.


def lead(suspect: int, peer: int | None, excess_seconds: float, *, against_past: bool = True) -> dict[str, Any]:
    """What a detector puts in its evidence to have the line looked for."""
    return {"lead": {"suspect": suspect, "peer": peer, "excess_seconds": excess_seconds, "against_past": against_past}}


def keep_line(before: Finding | None, verdict: Finding) -> Finding:
    """The verdict, with the line that was already found for the same culprit and phase.

    The line is kept in the finding, so it outlasts a change of cause or severity, and a restart of the hub.
    """
    if before is None or not _has_line(before) or before.phase is not verdict.phase:
        return verdict
    sampled = before.evidence.get("line_rank", next(iter(before.ranks), None))
    if verdict.ranks and sampled not in verdict.ranks:
        return verdict
    return _with_line(verdict, sampled, before.where, [row for row in before.details if row[0] in _LINE_LABELS])


def _has_line(finding: Finding) -> bool:
    """A line that only waits for the device counts too, though it gives no `where`."""
    return finding.where is not None or "line_rank" in finding.evidence


def _with_line(finding: Finding, rank: int | None, where: Frame | None, rows: list[tuple[str, str]]) -> Finding:
    others = (row for row in finding.details if row[0] not in _LINE_LABELS)
    return replace(finding, where=where, details=(*others, *rows), evidence=finding.evidence | {"line_rank": rank})


@dataclass
class _Samples:
    count: int = 0
    hits: dict[Line, float] = field(default_factory=dict)
    step_seconds: float = 0.0

    def add(self, profile: StackSamples, step_seconds: float) -> None:
        self.count, self.step_seconds = self.count + profile.samples, step_seconds
        for line, share in profile.shares:
            self.hits[line] = self.hits.get(line, 0.0) + share * profile.samples

    def seconds(self, line: Line) -> float:
        return self.hits.get(line, 0.0) / max(self.count, 1) * self.step_seconds

    def variance(self, line: Line) -> float:
        return (self.hits.get(line, 0.0) + 1) * (self.step_seconds / self.count) ** 2 if self.count else 0.0


@dataclass
class _Case:
    suspect: int
    peer: int | None
    phase: Phase
    own: _Samples = field(default_factory=_Samples)
    other: _Samples = field(default_factory=_Samples)
    rounds: int = 0
    line: Line | None = None
    closed: bool = False


@dataclass(frozen=True)
class _Asked:
    request_id: str
    seconds: int
    into: _Samples | None  # None for a sample of the healthy past.


class Sampling:
    def __init__(self) -> None:
        self._asked: dict[int, _Asked] = {}  # By rank.
        self._cases: dict[str, _Case] = {}  # By finding.
        self._past: dict[int, _Samples] = {}  # By rank.
        self._past_at = -math.inf

    def is_awaited(self, finding: Finding) -> bool:
        return finding.id in self._cases and not self._cases[finding.id].closed

    def take(self, job: Job) -> None:
        """Add the samples that have come. Ask again for those of a finding, if their agent was out of reach."""
        for rank, asked in list(self._asked.items()):
            if job.broker.is_pending(asked.request_id):
                continue
            del self._asked[rank]
            answer = next(iter(job.broker.answers(asked.request_id).values()), None)
            if isinstance(answer, StackSamples):
                if (into := asked.into) is None:
                    into = self._past[rank] = _Samples()
                into.add(answer, _step_seconds(job))
            elif answer is None and any(asked.into is own for c in self._cases.values() for own in (c.own, c.other)):
                self._ask(job, rank, asked.into, asked.seconds)

    def explain(self, job: Job, finding: Finding) -> Finding:
        """The finding, with its line if that is known by now."""
        wanted = finding.evidence.get("lead")
        if not wanted or finding.phase is None or finding.severity is Severity.INFO or not job.nodes:
            return finding
        case = self._cases.get(finding.id)
        if case is None and _has_line(finding):  # An earlier hub found it.
            return finding
        if case is None or case.phase is not finding.phase or case.suspect not in (finding.ranks or [case.suspect]):
            case = self._cases[finding.id] = _Case(wanted["suspect"], wanted["peer"], finding.phase)
            if case.peer is None and wanted["against_past"]:
                case.other = self._past.get(case.suspect, case.other)
        self._pursue(job, case, wanted["excess_seconds"])
        if case.line is None:
            return finding
        suspect = job.ranks.get(case.suspect) or job.absent.get(case.suspect)
        if _READS_BACK.search(case.line.source) and suspect and suspect.info.gpu_uuid:
            return _with_line(finding, case.suspect, None, [ON_DEVICE])
        frame, source = case.line.frame, case.line.source
        rows = [("line", f"{frame.file}:{frame.line}, in {frame.function}")] + [("", source)] * bool(source)
        return _with_line(finding, case.suspect, frame, rows)

    def tidy(self, job: Job, open_findings: list[Finding]) -> None:
        """Drop what is no longer needed, and sample the past while all is well."""
        self._cases = {finding.id: self._cases[finding.id] for finding in open_findings if finding.id in self._cases}
        if open_findings or not job.nodes or job.now < self._past_at + PAST_EVERY_SECONDS:
            return
        if job.step_times.rows_covering(PAST_AFTER_SECONDS, 2) <= len(job.step_times):
            self._past_at = job.now
            for members in list(job.peer_groups.peers.values())[:MAX_PAST_RANKS]:
                self._ask(job, members[0], None, MIN_SECONDS)

    def _pursue(self, job: Job, case: _Case, excess_seconds: float) -> None:
        # A sample of the past gives way, since the fault is in it.
        busy = {rank for rank, asked in self._asked.items() if asked.into is not None}
        if case.closed or case.suspect in busy or case.peer in busy:
            return
        if case.rounds:
            last = case.rounds == MAX_ROUNDS or not case.own.count
            case.line = _pick(case, excess_seconds, last=last)
            case.closed = last or case.line is not None
        if not case.closed:
            self._ask(job, case.suspect, case.own, MIN_SECONDS << case.rounds)
            if case.peer is not None:
                self._ask(job, case.peer, case.other, MIN_SECONDS << case.rounds)
            case.rounds += 1

    def _ask(self, job: Job, rank: int, into: _Samples | None, least_seconds: int) -> None:
        if rank in self._asked:
            job.broker.cancel(self._asked.pop(rank).request_id)
        if rank in job.ranks:
            seconds = min(max(least_seconds, round(2 * _step_seconds(job))), MAX_SECONDS)
            request = SampleStacks(rank=rank, seconds=seconds)
            request_id = job.broker.ask([job.ranks[rank].agent], request, expires_seconds=seconds + LATE_SECONDS)
            self._asked[rank] = _Asked(request_id, seconds, into)


def _step_seconds(job: Job) -> float:
    step_times = job.step_times
    return float(step_times.seconds[-step_times.rows_covering(MIN_SECONDS, 1) :].mean()) if len(step_times) else 0.0


def _pick(case: _Case, excess_seconds: float, *, last: bool) -> Line | None:
    """A worker's line or autograd's comes before the main thread's, which only waits for it."""
    own, other = case.own, case.other
    phase = Phase.OTHER if case.phase is Phase.FORWARD else case.phase
    lines = [line for line in own.hits if line.phase is phase]
    inner = [line for line in lines if line.inner]
    outer = [line for line in lines if not line.inner]

    def excess(line: Line) -> float:
        return own.seconds(line) - other.seconds(line)

    for candidates in (inner, outer):
        best = max(candidates, key=excess, default=None)
        if best is None:
            continue
        noise = math.sqrt(own.variance(best) + other.variance(best))
        if excess(best) >= max(SIGMAS * noise, MIN_EXPLAINED * excess_seconds):
            return best
        if candidates is inner and not last and sum(map(own.seconds, inner)) >= MIN_EXPLAINED * excess_seconds:
            return None  # More samples may yet single one out.
    busiest = max(outer, key=own.seconds, default=None)
    if busiest is not None and own.seconds(busiest) >= ONLY_LINE_SHARE * max(
        sum(map(own.seconds, outer)), excess_seconds
    ):
        return busiest
    return None
