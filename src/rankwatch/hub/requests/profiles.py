"""Asks ranks for a profile, collects each rank's capture, and publishes them as one profile.

An order names the steps and ranks to profile. A user's order has an id. Periodic profiles, which ranks start by
themselves, have the id 0.
"""

import math
import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from rankwatch.base.errors import InputError
from rankwatch.base.text import SayOnce, duration, name_ranks, plural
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
from rankwatch.views.pause import looks_paused
from rankwatch.views.profile import Table, table_of

PICKUP_SECONDS = 1.0  # How long the ranks may take to see an order that has reached their node.
LATE_SECONDS = 30.0  # How long to wait for a rank's capture after it was due.
MAX_PENDING = 3  # The most periodic profiles that may wait for captures at once.
HUNG_EXPIRY_SECONDS = 60.0  # A request expires after this long in a hung job, which seldom recovers.
QUIET_EXPIRY_SECONDS = 600.0  # It expires after this long in any other pause, such as an evaluation.
_NONE_CAME = "no profile came before the job ended, restarted or moved on"


@dataclass
class _PendingProfile:
    """An order, and the captures that have arrived for it."""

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
        """Whether a rank's exit cut its capture short. That can arrive before the hub knows that the job is over."""
        return any(note.endswith(JOB_ENDED) for capture in self.captures.values() for note in capture.notes)


class Profiles:
    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        self._job, self._say_once = job, SayOnce(say)
        self._files: ProfileFiles | None = None
        self._asked: _PendingProfile | None = None
        self._asked_at, self._request_id = 0.0, ""
        # An expired order. Its ranks still have it, and answer if the job recovers.
        self._expired: _PendingProfile | None = None
        self._attempt: object = None
        self._periodic: dict[int, _PendingProfile] = {}  # By the step that they follow.
        self._newest: SavedProfile | None = None  # The profile to show by default.
        self._answer: SavedProfile | None = None  # The result of the user's last order.
        self._problem: str | None = None  # Why that result isn't the one shown.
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
        """Order a profile of `steps` steps. With `ranks` None, the ranks are chosen from the open findings."""
        job = self._job
        if job.phase not in (JobPhase.STARTING, JobPhase.RUNNING) or not job.world_size:
            raise InputError("the job isn't running, so it can't be profiled")
        if not 1 <= steps <= MAX_STEPS:
            raise InputError(f"steps must be from 1 to {MAX_STEPS}, not {steps}")
        chosen = sorted(set(self._default_ranks(findings) if ranks is None else ranks))
        if not 1 <= len(chosen) <= MAX_PROFILED_RANKS:
            raise InputError(f"a profile takes 1 to {MAX_PROFILED_RANKS} ranks, not {len(chosen):,}")
        if unknown := [rank for rank in chosen if not 0 <= rank < job.world_size]:
            raise InputError(f"there is no rank {unknown[0]} in this job of {plural(job.world_size, 'rank')}")
        # Start far enough ahead: the step count is up to one report old, and the order goes out with the next.
        delay_seconds = 2 * report_seconds(job.world_size, calm=True) + PICKUP_SECONDS
        steps_ahead = math.ceil(delay_seconds / job.totals.usual_step_seconds) if job.totals.usual_step_seconds else 1
        after = max(max((record.report.steps for record in job.rank_records), default=0) + steps_ahead, SKIPPED_STEPS)
        self._asked = _PendingProfile(
            ProfileOrder(id=self._new_id(), after_step=after, steps=steps, ranks=tuple(chosen))
        )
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
        """The newest profile, even while another is pending. If there is none, says why the last request failed."""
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
                self._periodic.setdefault(order.after_step, _PendingProfile(order)).captures[capture.rank] = capture
            elif self._asked is not None and self._asked.order.id == order.id:
                self._asked.captures[capture.rank] = capture
            elif self._expired is not None and self._expired.order.id == order.id:
                self._expired.captures[capture.rank] = capture

    def tick(self, *, final: bool) -> None:
        """Publish the profiles that are complete or overdue, and expire a request that the job makes no steps for."""
        done = [step for step, pending in self._periodic.items() if self._is_over(pending, final)]
        if done := done or sorted(self._periodic)[:-MAX_PENDING]:
            # A window that the job's end cut short is worth less than the one before it.
            self._publish(max((self._periodic[step] for step in done), key=_preference), interrupted=final)
            self._periodic = {step: pending for step, pending in self._periodic.items() if step > max(done)}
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
        """Seconds since any live rank finished a step. Checks nodes, not ranks, for speed."""
        job = self._job
        stepped_at = max((node.stepped_at for node in job.nodes.values()), default=-math.inf)
        return job.now - (stepped_at if math.isfinite(stepped_at) else self._asked_at)

    def _seconds_left(self) -> float:
        """Seconds until the pending request expires, if no step comes."""
        job = self._job
        limit = HUNG_EXPIRY_SECONDS if job.is_hung else max(QUIET_EXPIRY_SECONDS, hang_timeout(job))
        return limit - min(self._quiet_seconds(), job.now - self._asked_at)

    def _is_held_up(self) -> bool:
        job = self._job
        return job.is_hung or looks_paused(self._quiet_seconds(), job.totals.usual_step_seconds)

    def _waiting(self, order: ProfileOrder) -> str:
        if self._is_held_up():
            return (
                f"A profile needs steps, and the job {'is hung: it ' * self._job.is_hung}has made none for "
                f"{duration(self._quiet_seconds())}. The request expires in {duration(max(self._seconds_left(), 1))}."
            )
        return f"Profiling {plural(order.steps, 'step')} after step {order.after_step:,}."

    def _default_ranks(self, findings: Iterable[Finding]) -> list[int]:
        """The ranks to profile by default: open findings' culprits, a peer to compare them with, and an even spread."""
        job = self._job
        culprits = {rank for finding in findings for rank in finding.ranks[:DEFAULT_RANKS] if rank < job.world_size}
        ranks = sorted(culprits)[:DEFAULT_RANKS]
        for members in job.peer_groups.peers.values():
            if not set(ranks).isdisjoint(members):
                ranks += [rank for rank in members if rank not in culprits][:1]
        return [*ranks, *spread_ranks(job.world_size)]

    def _new_id(self) -> int:
        """A new id, based on the time so that a restarted hub repeats none."""
        self._last_id = max(self._last_id + 1, time.time_ns() // 10**6)
        return self._last_id

    def _is_over(self, pending: _PendingProfile, final: bool) -> bool:
        """Whether to stop waiting: every capture has arrived, or the missing ones are overdue."""
        job, order = self._job, pending.order
        awaited = [job.ranks.get(rank) for rank in pending.missing]
        if final or not awaited:
            return True
        # Allow for a rank that had to wait for another profile to end, and then start this one again.
        late_step = order.after_step + 3 * (order.steps + SETTLING_STEPS) + SKIPPED_STEPS
        coming = any(
            record is None
            or (record.report.state in (RankState.STARTING, RankState.RUNNING) and record.report.steps <= late_step)
            for record in awaited
        )
        pending.due_since = None if coming else pending.due_since or job.now
        return pending.due_since is not None and job.now - pending.due_since > LATE_SECONDS

    def _publish(self, pending: _PendingProfile, *, interrupted: bool, why_missing: str = _NONE_CAME) -> None:
        """Build a profile from the captures, and save it. `interrupted` means that the job ended, restarted or hung."""
        asked = bool(pending.order.id)
        captures = [capture for _, capture in sorted(pending.captures.items()) if capture.steps]
        notes = _notes(pending, why_missing)
        if not asked and not captures:
            if self._newest is None:
                self._say_once("skipped", f"skipped a profile ({'; '.join(notes)}).")
            return
        profile = SavedProfile(
            id=pending.order.id or self._new_id(),
            captures=tuple(replace(capture, trace=b"", notes=()) for capture in captures),
            differences=differences(captures, self._job.peer_groups.peers.values()),
            notes=notes,
            cut_off=not pending.is_whole and (interrupted or pending.saw_the_end or self._has_lost_a_rank()),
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


def _preference(pending: _PendingProfile) -> tuple[int, int]:
    """A sort key that prefers more captured steps, and then the later profile."""
    return sum(capture.steps for capture in pending.captures.values()), pending.order.after_step


def _replaces(new: SavedProfile, old: SavedProfile | None) -> bool:
    """Whether to show `new` in place of `old`. A cut-off profile replaces only a cut-off one with no more steps."""
    if old is None or not new.cut_off:
        return True
    return old.cut_off and sum(c.steps for c in new.captures) >= sum(c.steps for c in old.captures)


def _notes(pending: _PendingProfile, why_missing: str) -> tuple[str, ...]:
    ranks: dict[str, list[int]] = {why_missing: pending.missing}
    for rank, capture in pending.captures.items():
        for note in capture.notes:
            ranks.setdefault(note, []).append(rank)
    return tuple(f"{name_ranks(own)}: {note}" for note, own in ranks.items() if own)
