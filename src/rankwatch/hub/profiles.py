"""Asks ranks for a profile, and gathers their captures."""

import math
import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from rankwatch.detectors.job import Job
from rankwatch.detectors.layers import differences
from rankwatch.hub.profile_files import ProfileFiles
from rankwatch.schema.errors import InputError
from rankwatch.schema.finding import Finding
from rankwatch.schema.profile import (
    DEFAULT_RANKS,
    MAX_PROFILED_RANKS,
    MAX_STEPS,
    SETTLING_STEPS,
    SKIPPED_STEPS,
    Capture,
    ProfileOrder,
    SavedProfile,
    spread_ranks,
)
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import report_seconds
from rankwatch.schema.status import JobPhase
from rankwatch.schema.text import name_ranks, plural
from rankwatch.views.profile import Table, table_of

HEED_SECONDS = 1.0  # From an order's arrival on a node until its ranks have it.
LATE_SECONDS = 30.0  # Once a window should be over, how long a silent rank is waited for.
MAX_GATHERING = 3  # Periodic windows of which some ranks' captures are still to come.


@dataclass
class _Gathering:
    order: ProfileOrder
    captures: dict[int, Capture] = field(default_factory=dict)
    due_since: float | None = None

    @property
    def missing(self) -> list[int]:
        return [rank for rank in self.order.ranks if rank not in self.captures]


class Profiles:
    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        self._job, self._say = job, say
        self.files: ProfileFiles | None = None
        self._asked: _Gathering | None = None
        self._attempt: object = None
        self._periodic: dict[int, _Gathering] = {}  # By the step that they follow.
        self._newest: SavedProfile | None = None
        self._answer: SavedProfile | None = None  # To the last order.
        self._said: set[str] = set()
        self._last_id = 0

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
        lead = math.ceil(lead_seconds / job.tally.usual_step_seconds) if job.tally.usual_step_seconds else 1
        after = max(max((track.report.steps for track in job.tracks), default=0) + lead, SKIPPED_STEPS)
        self._asked = _Gathering(ProfileOrder(id=self._new_id(), after_step=after, steps=steps, ranks=tuple(chosen)))
        self._attempt = job.history
        return self._asked.order

    def table(self, wanted: int | None = None, *, unfold: bool = False) -> Table:
        """The newest profile, or the answer to one order."""
        if self._asked is not None and wanted in (None, self._asked.order.id):
            return Table(state="pending", id=self._asked.order.id)
        profile = self._newest if wanted is None else self._answer
        if profile is None or wanted not in (None, profile.id):
            return Table(state="none")
        return table_of(profile, self.files.folder if self.files else None, unfold=unfold)

    def take(self, captures: Iterable[Capture]) -> None:
        for capture in captures:
            order = capture.order
            if capture.rank not in order.ranks or len(order.ranks) > MAX_PROFILED_RANKS:
                continue
            if not order.id:
                self._periodic.setdefault(order.after_step, _Gathering(order)).captures[capture.rank] = capture
            elif self._asked is not None and self._asked.order.id == order.id:
                self._asked.captures[capture.rank] = capture

    def tick(self, *, final: bool) -> None:
        done = [step for step, gathering in self._periodic.items() if self._is_over(gathering, final)]
        if done := done or sorted(self._periodic)[:-MAX_GATHERING]:
            # A window that the job's end cut short is worth less than the one before it.
            self._publish(max((self._periodic[step] for step in done), key=_worth))
            self._periodic = {step: gathering for step, gathering in self._periodic.items() if step > max(done)}
        if self._asked is not None and self._is_over(self._asked, final or self._attempt is not self._job.history):
            self._publish(self._asked)
            self._asked = None

    def _usual_ranks(self, findings: Iterable[Finding]) -> list[int]:
        """An even spread, and the culprits of open findings, each with a peer to be compared with."""
        job = self._job
        culprits = {rank for finding in findings for rank in finding.ranks[:DEFAULT_RANKS] if rank < job.world_size}
        ranks = sorted(culprits)[:DEFAULT_RANKS]
        for members in job.roster.peers.values():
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
            track is None
            or (track.report.state in (RankState.STARTING, RankState.RUNNING) and track.report.steps <= late_step)
            for track in awaited
        )
        gathering.due_since = None if coming else gathering.due_since or job.now
        return gathering.due_since is not None and job.now - gathering.due_since > LATE_SECONDS

    def _publish(self, gathering: _Gathering) -> None:
        asked = bool(gathering.order.id)
        captures = [capture for _, capture in sorted(gathering.captures.items()) if capture.steps]
        notes = _notes(gathering)
        if not asked and not captures:
            if self._newest is None:
                self._say_once("skipped", f"skipped a profile ({'; '.join(notes)}).")
            return
        profile = SavedProfile(
            id=gathering.order.id or self._new_id(),
            captures=tuple(replace(capture, trace=b"", notes=()) for capture in captures),
            differences=differences(captures, self._job.roster.peers.values()),
            notes=notes,
        )
        if captures and self.files is not None:
            profile = self.files.keep(profile, captures, asked=asked)
            if not asked:
                command = f"rankwatch profile --show {shlex.quote(self.files.folder)}"
                self._say_once("saved", f"saved a first profile: {command}")
        self._newest = profile
        self._answer = profile if asked else self._answer

    def _say_once(self, event: str, message: str) -> None:
        if event not in self._said:
            self._said.add(event)
            self._say(message)


def _worth(gathering: _Gathering) -> tuple[int, int]:
    return sum(capture.steps for capture in gathering.captures.values()), gathering.order.after_step


def _notes(gathering: _Gathering) -> tuple[str, ...]:
    ranks: dict[str, list[int]] = {"no profile came before the job ended, restarted or moved on": gathering.missing}
    for rank, capture in gathering.captures.items():
        for note in capture.notes:
            ranks.setdefault(note, []).append(rank)
    return tuple(f"{name_ranks(own)}: {note}" for note, own in ranks.items() if own)
