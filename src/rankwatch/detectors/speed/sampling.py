"""Finds the source line behind a speed finding, from py-spy stack samples.

The slow rank is compared with a healthy peer. If it has none, it is compared with a baseline: samples of itself that
were taken while the job was healthy.
"""

import math
import re
from dataclasses import dataclass, field

from rankwatch.base.frames import Frame
from rankwatch.detectors.liveness.hang_timeout import usual_seconds
from rankwatch.detectors.speed.source_line import ON_DEVICE, has_line, with_gil, with_line
from rankwatch.detectors.words import line_row
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.phases import Phase
from rankwatch.schema.requests import Line, SampleStacks, StackSamples
from rankwatch.state.job import Job

MIN_SECONDS, MAX_SECONDS = 2, 120  # Limits on one round of sampling, which covers at least two steps.
LATE_SECONDS = 30.0  # How long an answer may take after its round. py-spy is slow to start on a busy node.
MAX_ROUNDS = 5  # Each round is twice as long as the last, and their samples add up.
SIGMAS = 3.0  # A line's extra time must be this many standard errors, to rule out sampling noise.
MIN_EXPLAINED = 0.25  # A line must account for this much of the excess.
MIN_GIL_SHARE = 0.5  # A thread must hold the GIL for this much of the excess, since it delays the rank for no longer.
ONLY_LINE_SHARE = 0.9  # A line with this share of its phase is reported, even if the peer spends as long in it.
# When the baseline is first sampled, and how often it is renewed.
BASELINE_AFTER_SECONDS, BASELINE_EVERY_SECONDS = 2.0, 600.0
# While the step time stays within this share of the baseline's, new samples would be the same, so they are rarer.
SAME_STEP_SHARE, SAME_BASELINE_SECONDS = 0.05, 3600.0
NEW_WORK_BASELINE_SECONDS = 30.0  # It is renewed when the work changes, but no more often than this.
MAX_BASELINE_RANKS = 16  # One rank of each peer group is sampled for the baseline, up to this many.
# These say nothing against the job's speed, and the last two can stay open for a whole run.
_HEALTHY_WITH = (Kind.WORK_CHANGED, Kind.NOT_MEASURING, Kind.REPEATED_EPOCH)
# Source lines that may synchronize with the GPU. Time spent in one is the GPU's, and not that line's.
_SYNCS_DEVICE = re.compile(
    r"\.(item|cpu|tolist|numpy|nonzero|unique)\(|synchronize\(|\b(float|int|bool|print)\(|^(if|assert) "
)


@dataclass
class _Samples:
    """A rank's stack samples, added up over rounds."""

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
class _LineSearch:
    """The search for one finding's source line. `own` holds the suspect's samples, and `other` the reference's."""

    suspect: int
    peer: int | None
    phase: Phase
    own: _Samples = field(default_factory=_Samples)
    other: _Samples = field(default_factory=_Samples)
    rounds: int = 0
    line: Line | None = None
    closed: bool = False


@dataclass(frozen=True)
class _PendingRequest:
    request_id: str
    seconds: int
    into: _Samples | None  # Where the answer is added. None for a baseline.


class Sampling:
    def __init__(self) -> None:
        self._asked: dict[int, _PendingRequest] = {}  # By rank.
        self._searches: dict[str, _LineSearch] = {}  # By finding.
        self._baselines: dict[int, _Samples] = {}  # By rank.
        self._first_baselines: dict[int, _Samples] = {}  # By rank: the earliest since the work last changed.
        self._baseline_at = -math.inf
        self._changed_step: int | None = None  # Of the last change in the work that the baselines follow.

    def is_awaited(self, finding: Finding) -> bool:
        """Whether the search for this finding's line is still going on."""
        return finding.id in self._searches and not self._searches[finding.id].closed

    def take(self, job: Job) -> None:
        """Add the samples that have arrived. If a finding's request got no answer, ask again."""
        for rank, asked in list(self._asked.items()):
            if job.broker.is_pending(asked.request_id):
                continue
            del self._asked[rank]
            answer = next(iter(job.broker.answers(asked.request_id).values()), None)
            if isinstance(answer, StackSamples):
                if (into := asked.into) is None:
                    into = self._baselines[rank] = _Samples()
                    if answer.samples:
                        self._first_baselines.setdefault(rank, into)
                into.add(answer, _step_seconds(job))
            elif answer is None:
                wanted = (samples for search in self._searches.values() for samples in (search.own, search.other))
                if any(asked.into is samples for samples in wanted):
                    self._ask(job, rank, asked.into, asked.seconds)

    def explain(self, job: Job, finding: Finding) -> Finding:
        """Start or continue the search for a finding's line. Returns the finding, with the line once it is known."""
        wanted = finding.evidence.get("lead")
        if not wanted or finding.phase is None or finding.severity is Severity.INFO or not job.nodes:
            return finding
        search = self._searches.get(finding.id)
        if search is None and has_line(finding):  # An earlier hub found it.
            return finding
        if search is not None and (not search.closed or (search.line and search.line.thread)):
            search.phase = finding.phase  # Its samples are of all phases.
        if (
            search is None
            or search.phase is not finding.phase
            or search.suspect not in (finding.ranks or [search.suspect])
        ):
            search = self._searches[finding.id] = _LineSearch(wanted["suspect"], wanted["peer"], finding.phase)
            if search.peer is None and wanted["against_past"]:
                baselines = self._first_baselines if wanted.get("far_past") else self._baselines
                search.other = baselines.get(search.suspect, search.other)
        total_seconds = max(sum(finding.evidence.get("excess_seconds", {}).values()), wanted["excess_seconds"])
        self._advance(job, search, wanted["excess_seconds"], total_seconds)
        if search.line is None:
            return finding
        suspect = job.ranks.get(search.suspect) or job.absent.get(search.suspect)
        if thread := search.line.thread:
            frames = {line.frame for line in search.own.hits if line.thread == thread}
            held = sum(hits for line, hits in search.own.hits.items() if line.thread and line.frame in frames)
            finding = with_gil(finding, thread, round(min(held / search.own.count, 1.0), 2))
        elif _SYNCS_DEVICE.search(search.line.source) and suspect and suspect.info.gpu_uuid:
            return with_line(finding, search.suspect, None, [ON_DEVICE])
        frame, source = search.line.frame, search.line.source
        rows = [line_row(frame)] + [("", source)] * bool(source)
        return with_line(finding, search.suspect, frame, rows)

    def tidy(self, job: Job, open_findings: list[Finding]) -> None:
        """Drop the searches of resolved findings, and renew the baseline while nothing is wrong."""
        self._searches = {
            finding.id: self._searches[finding.id] for finding in open_findings if finding.id in self._searches
        }
        change = first_of(Kind.WORK_CHANGED, open_findings)
        is_outdated = change is not None and change.step != self._changed_step
        every = (NEW_WORK_BASELINE_SECONDS if self._changed_step else 0.0) if is_outdated else BASELINE_EVERY_SECONDS
        is_healthy = all(finding.kind in _HEALTHY_WITH for finding in open_findings)
        if not is_healthy or not job.nodes or job.now < self._baseline_at + every:
            return
        if not is_outdated and job.now < self._baseline_at + SAME_BASELINE_SECONDS and self._is_baseline_current(job):
            return
        if change is not None and is_outdated:
            self._changed_step, self._first_baselines = change.step, {}
        if job.step_times.rows_covering(BASELINE_AFTER_SECONDS, 2) <= len(job.step_times):
            self._baseline_at = job.now
            for members in list(job.peer_groups.peers.values())[:MAX_BASELINE_RANKS]:
                self._ask(job, members[0], None, MIN_SECONDS)

    def _is_baseline_current(self, job: Job) -> bool:
        seconds = usual_seconds(job) or 0.0
        return bool(self._baselines) and all(
            each.count and abs(seconds - each.step_seconds) <= SAME_STEP_SHARE * seconds
            for each in self._baselines.values()
        )

    def _advance(self, job: Job, search: _LineSearch, excess_seconds: float, total_seconds: float) -> None:
        """Once a round of samples is in, pick a line or start the next round."""
        # A pending baseline request doesn't count as busy. It is replaced, since its samples would include the fault.
        busy = {rank for rank, asked in self._asked.items() if asked.into is not None}
        if search.closed or search.suspect in busy or search.peer in busy:
            return
        if search.rounds:
            last = search.rounds == MAX_ROUNDS or not search.own.count
            search.line = _pick_gil_holder(search, total_seconds) or _pick_line(search, excess_seconds, last=last)
            search.closed = last or search.line is not None
        if not search.closed:
            self._ask(job, search.suspect, search.own, MIN_SECONDS << search.rounds)
            if search.peer is not None:
                self._ask(job, search.peer, search.other, MIN_SECONDS << search.rounds)
            search.rounds += 1

    def _ask(self, job: Job, rank: int, into: _Samples | None, least_seconds: int) -> None:
        if rank in self._asked:
            job.broker.cancel(self._asked.pop(rank).request_id)
        if rank in job.ranks:
            seconds = min(max(least_seconds, round(2 * _step_seconds(job))), MAX_SECONDS)
            request = SampleStacks(rank=rank, seconds=seconds)
            request_id = job.broker.ask([job.ranks[rank].agent], request, expires_seconds=seconds + LATE_SECONDS)
            self._asked[rank] = _PendingRequest(request_id, seconds, into)


def _step_seconds(job: Job) -> float:
    step_times = job.step_times
    return float(step_times.seconds[-step_times.rows_covering(MIN_SECONDS, 1) :].mean()) if len(step_times) else 0.0


def _pick_gil_holder(search: _LineSearch, total_seconds: float) -> Line | None:
    """The busiest line of the background thread whose hold on the GIL explains the extra time, if there is one."""
    own, other = search.own, search.other
    # A thread that makes the batches slows the rank by being late, whether or not it holds the GIL.
    producing = {line.frame for line in own.hits if line.inner and line.phase is Phase.DATA is search.phase}
    lines = [line for line in own.hits if line.thread and line.frame not in producing]
    if not lines or (search.phase is Phase.DATA and not other.count):
        return None
    # Threads are compared together, since a script may start a new one, with a new name, for each task.
    theirs = [line for line in other.hits if line.thread]
    excess = sum(map(own.seconds, lines)) - sum(map(other.seconds, theirs))
    noise = math.sqrt(sum(map(own.variance, lines)) + sum(map(other.variance, theirs)))
    if excess < max(SIGMAS * noise, MIN_GIL_SHARE * total_seconds):
        return None
    by_frame: dict[Frame, float] = {}
    for samples, sign, held in ((own, 1, lines), (other, -1, theirs)):
        for line in held:
            by_frame[line.frame] = by_frame.get(line.frame, 0.0) + sign * samples.seconds(line)
    return max(lines, key=lambda line: (by_frame[line.frame], own.seconds(line)))


def _pick_line(search: _LineSearch, excess_seconds: float, *, last: bool) -> Line | None:
    """The line that explains the extra time, or None if none stands out yet.

    Lines in a loader worker or on autograd's thread are tried first, since the main thread only waits for them.
    """
    own, other = search.own, search.other
    phase = Phase.OTHER if search.phase in (Phase.FORWARD, Phase.GENERATE) else search.phase
    lines = [line for line in own.hits if line.phase is phase and not line.thread]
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
    needed = ONLY_LINE_SHARE * max(sum(map(own.seconds, outer)), excess_seconds)
    return busiest if busiest is not None and own.seconds(busiest) >= needed else None
