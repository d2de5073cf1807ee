"""Asks ranks for a profile, and gathers their captures."""

import math
import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from rankwatch.base.errors import InputError
from rankwatch.base.text import duration, name_ranks, plural
from rankwatch.detectors.liveness.hang_timeout import hang_timeout
from rankwatch.detectors.speed.layers import differences
from rankwatch.runs.profile_files import ProfileFiles
from rankwatch.schema.finding import Finding
from rankwatch.schema.profile import (
    DEFAULT_RANKS,
    JOB_ENDED,
    MAX_PROFILED_RANKS,
    MAX_STEPS,
    SETTLING_STEPS,
    SKIPPED_STEPS,
    Capture,
    ProfileOrder,
    ProfileProgress,
    SavedProfile,
    spread_ranks,
)
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import report_seconds
from rankwatch.schema.requests import OfferProfile
from rankwatch.schema.status import JobPhase
from rankwatch.state.broker import EVERY_AGENT
from rankwatch.state.job import Job
from rankwatch.views.pause import MIN_PAUSE_SECONDS
from rankwatch.views.profile import Table, table_of

HEED_SECONDS = 1.0  # From an order's arrival on a node until its ranks have it.
LATE_SECONDS = 30.0  # Once a window should be over, how long a silent rank is waited for.
LATE_STEPS = 3  # With no step for so many usual ones, a request says that it waits for the job.
MAX_GATHERING = 3  # Periodic windows of which some ranks' captures are still to come.
HUNG_EXPIRY_SECONDS = 60.0  # A request waits this long in a hung job, which seldom comes back,
QUIET_EXPIRY_SECONDS = 600.0  # and this long in any other pause, such as an evaluation.
_NONE_CAME = "no profile came before the job ended, restarted or moved on"


@dataclass
class _Gathering:
    order: ProfileOrder
    captures: dict[int, Capture] = field(default_factory=dict)
    due_since: float | None = None

    @property
    def missing(self) -> list[int]:
        return [rank for rank in self.order.ranks if rank not in self.captures]

    @property
    def is_whole(self) -> bool:
        return not self.missing and all(capture.steps >= self.order.steps for capture in self.captures.values())

    @property
    def saw_the_end(self) -> bool:
        """A rank hands in a window that its exit stopped before the hub knows that the job is over."""
        return any(note.endswith(JOB_ENDED) for capture in self.captures.values() for note in capture.notes)


class Profiles:
    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        self._job, self._say = job, say
        self._files: ProfileFiles | None = None
        self._asked: _Gathering | None = None
        self._asked_at, self._request_id = 0.0, ""
        self._expired: _Gathering | None = None  # Its ranks have the order, and still answer if the job recovers.
        self._attempt: object = None
        self._periodic: dict[int, _Gathering] = {}  # By the step that they follow.
        self._newest: SavedProfile | None = None  # That is worth showing.
        self._answer: SavedProfile | None = None  # To the last order.
        self._problem: str | None = None  # Why that answer is not the one to show.
        self._said: set[str] = set()
        self._last_id = 0

    @property
    def files(self) -> ProfileFiles | None:
        return self._files

    @files.setter
    def files(self, files: ProfileFiles) -> None:
        self._files, self._newest = files, files.read_newest()

    @property
    def order(self) -> ProfileOrder | None:
        return self._asked.order if self._asked else None

    def ask(self, steps: int, ranks: Sequence[int] | None, findings: Iterable[Finding]) -> ProfileOrder:
        job = self._job
        if job.phase not in (JobPhase.STARTING, JobPhase.RUNNING) or not job.world_size:
            raise InputError("the job isn't running, so it can't be profiled")
        if not 1 <= steps <= MAX_STEPS:
            raise InputError(f"steps must be from 1 to {MAX_STEPS}, not {steps}")
        chosen = sorted(set(self._usual_ranks(findings) if ranks is None else ranks))
        if not 1 <= len(chosen) <= MAX_PROFILED_RANKS:
            raise InputError(f"a profile takes 1 to {MAX_PROFILED_RANKS} ranks, not {len(chosen):,}")
        if strangers := [rank for rank in chosen if not 0 <= rank < job.world_size]:
            raise InputError(f"there is no rank {strangers[0]} in this job of {plural(job.world_size, 'rank')}")
        # The step count is up to one report old, and the order waits for the next.
        lead_seconds = 2 * report_seconds(job.world_size, calm=True) + HEED_SECONDS
        lead = math.ceil(lead_seconds / job.totals.usual_step_seconds) if job.totals.usual_step_seconds else 1
        after = max(max((record.report.steps for record in job.rank_records), default=0) + lead, SKIPPED_STEPS)
        self._asked = _Gathering(ProfileOrder(id=self._new_id(), after_step=after, steps=steps, ranks=tuple(chosen)))
        self._attempt, self._asked_at, self._expired = job.attempt, job.now, None
        self._request_id = job.broker.ask(
            [EVERY_AGENT], OfferProfile(order=self._asked.order), expires_seconds=math.inf
        )
        return self._asked.order

    def table(self, wanted: int | None = None, *, unfold: bool = False) -> Table:
        """The newest profile, or the answer to one order."""
        if self._asked is not None and wanted in (None, self._asked.order.id):
            order, left = self._asked.order, max(self._seconds_left(), 0.0) if self._is_held_up() else None
            return Table(state="pending", id=order.id, waiting=self._waiting(order), expires_in_seconds=left)
        if wanted is None:
            return self.last_table(unfold=unfold)
        return self._table_of(next((p for p in (self._answer, self._newest) if p and p.id == wanted), None), unfold)

    def last_table(self, *, unfold: bool = False) -> Table:
        """The newest profile, also while another is pending. With none, why the last request made none."""
        return self._table_of(self._newest or self._answer, unfold)

    def progress(self) -> ProfileProgress:
        shown_id = self._newest.id if self._newest else None
        if (order := self.order) is not None:
            return ProfileProgress(asked_id=order.id, waiting=self._waiting(order), shown_id=shown_id)
        asked_id = self._answer.id if self._answer else None
        return ProfileProgress(asked_id=asked_id, problem=self._problem, shown_id=shown_id)

    def take(self, captures: Iterable[Capture]) -> None:
        for capture in captures:
            order = capture.order
            if capture.rank not in order.ranks or len(order.ranks) > MAX_PROFILED_RANKS:
                continue
            if not order.id:
                self._periodic.setdefault(order.after_step, _Gathering(order)).captures[capture.rank] = capture
            elif self._asked is not None and self._asked.order.id == order.id:
                self._asked.captures[capture.rank] = capture
            elif self._expired is not None and self._expired.order.id == order.id:
                self._expired.captures[capture.rank] = capture

    def tick(self, *, final: bool) -> None:
        done = [step for step, gathering in self._periodic.items() if self._is_over(gathering, final)]
        if done := done or sorted(self._periodic)[:-MAX_GATHERING]:
            # A window that the job's end cut short is worth less than the one before it.
            self._publish(max((self._periodic[step] for step in done), key=_worth), interrupted=final)
            self._periodic = {step: gathering for step, gathering in self._periodic.items() if step > max(done)}
        if self._expired is not None and not self._expired.missing:
            self._publish(self._expired, interrupted=False)
            self._expired = None
        if self._asked is None:
            return
        interrupted = final or self._attempt is not self._job.attempt
        if self._is_over(self._asked, interrupted):
            self._publish(self._asked, interrupted=interrupted)
            self._asked = None
        elif self._seconds_left() <= 0:
            why = f"the request expired, as the job made no step for {duration(self._quiet_seconds())}"
            self._publish(self._asked, interrupted=True, why_missing=why)
            self._asked, self._expired = None, self._asked
        if self._asked is None:
            self._job.broker.cancel(self._request_id)

    def _table_of(self, profile: SavedProfile | None, unfold: bool) -> Table:
        if profile is None:
            return Table(state="none")
        return table_of(profile, self.files.folder if self.files else None, unfold=unfold)

    def _quiet_seconds(self) -> float:
        """Since any live rank ended a step. Checks nodes, not ranks, for speed."""
        job = self._job
        stepped_at = max((node.stepped_at for node in job.nodes.values()), default=-math.inf)
        return job.now - (stepped_at if math.isfinite(stepped_at) else self._asked_at)

    def _seconds_left(self) -> float:
        """Until the pending request expires, if no step comes."""
        job = self._job
        limit = HUNG_EXPIRY_SECONDS if job.is_hung else max(QUIET_EXPIRY_SECONDS, hang_timeout(job))
        return limit - min(self._quiet_seconds(), job.now - self._asked_at)

    def _is_held_up(self) -> bool:
        job = self._job
        return job.is_hung or self._quiet_seconds() > max(MIN_PAUSE_SECONDS, LATE_STEPS * job.totals.usual_step_seconds)

    def _waiting(self, order: ProfileOrder) -> str:
        if self._is_held_up():
            return (
                f"A profile needs steps, and the job {'is hung: it ' * self._job.is_hung}has made none for "
                f"{duration(self._quiet_seconds())}. The request expires in {duration(max(self._seconds_left(), 1))}."
            )
        return f"Profiling {plural(order.steps, 'step')} after step {order.after_step:,}."

    def _usual_ranks(self, findings: Iterable[Finding]) -> list[int]:
        """An even spread, and the culprits of open findings, each with a peer to be compared with."""
        job = self._job
        culprits = {rank for finding in findings for rank in finding.ranks[:DEFAULT_RANKS] if rank < job.world_size}
        ranks = sorted(culprits)[:DEFAULT_RANKS]
        for members in job.peer_groups.peers.values():
            if not set(ranks).isdisjoint(members):
                ranks += [rank for rank in members if rank not in culprits][:1]
        return [*ranks, *spread_ranks(job.world_size)]

    def _new_id(self) -> int:
        """From the time, so that a restarted hub repeats none."""
        self._last_id = max(self._last_id + 1, time.time_ns() // 10**6)
        return self._last_id

    def _is_over(self, gathering: _Gathering, final: bool) -> bool:
        job, order = self._job, gathering.order
        awaited = [job.ranks.get(rank) for rank in gathering.missing]
        if final or not awaited:
            return True
        # A window may have had to wait for another, and be begun again.
        late_step = order.after_step + 3 * (order.steps + SETTLING_STEPS) + SKIPPED_STEPS
        coming = any(
            record is None
            or (record.report.state in (RankState.STARTING, RankState.RUNNING) and record.report.steps <= late_step)
            for record in awaited
        )
        gathering.due_since = None if coming else gathering.due_since or job.now
        return gathering.due_since is not None and job.now - gathering.due_since > LATE_SECONDS

    def _publish(self, gathering: _Gathering, *, interrupted: bool, why_missing: str = _NONE_CAME) -> None:
        """`interrupted`: the job ended, restarted or hung."""
        asked = bool(gathering.order.id)
        captures = [capture for _, capture in sorted(gathering.captures.items()) if capture.steps]
        notes = _notes(gathering, why_missing)
        if not asked and not captures:
            if self._newest is None:
                self._say_once("skipped", f"skipped a profile ({'; '.join(notes)}).")
            return
        profile = SavedProfile(
            id=gathering.order.id or self._new_id(),
            captures=tuple(replace(capture, trace=b"", notes=()) for capture in captures),
            differences=differences(captures, self._job.peer_groups.peers.values()),
            notes=notes,
            cut_off=not gathering.is_whole and (interrupted or gathering.saw_the_end or self._has_lost_a_rank()),
        )
        newest = bool(captures) and _replaces(profile, self._newest)
        if captures and self.files is not None:
            profile = self.files.keep(profile, captures, asked=asked, newest=newest)
            if not asked:
                command = f"rankwatch profile --show {shlex.quote(self.files.folder)}"
                self._say_once("saved", f"saved a first profile: {command}")
        if newest:
            self._newest, self._problem = profile, None
        elif asked:
            what = "was cut off, so the profile before it is kept" if captures else "made no profile"
            self._problem = f"The last request {what} ({'; '.join(notes)})."
        self._answer = profile if asked else self._answer

    def _has_lost_a_rank(self) -> bool:
        return any(
            not record.report.alive or record.report.state is RankState.FAILED for record in self._job.rank_records
        )

    def _say_once(self, event: str, message: str) -> None:
        if event not in self._said:
            self._said.add(event)
            self._say(message)


def _worth(gathering: _Gathering) -> tuple[int, int]:
    return sum(capture.steps for capture in gathering.captures.values()), gathering.order.after_step


def _replaces(new: SavedProfile, old: SavedProfile | None) -> bool:
    """A profile that was cut off replaces only another such one, that has no more steps."""
    if old is None or not new.cut_off:
        return True
    return old.cut_off and sum(c.steps for c in new.captures) >= sum(c.steps for c in old.captures)


def _notes(gathering: _Gathering, why_missing: str) -> tuple[str, ...]:
    ranks: dict[str, list[int]] = {why_missing: gathering.missing}
    for rank, capture in gathering.captures.items():
        for note in capture.notes:
            ranks.setdefault(note, []).append(rank)
    return tuple(f"{name_ranks(own)}: {note}" for note, own in ranks.items() if own)
