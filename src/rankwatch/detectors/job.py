"""The state of a job, built from its agents' reports."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from rankwatch.detectors.departure import Departure
from rankwatch.detectors.history import History
from rankwatch.detectors.inquiries import Inquiries
from rankwatch.detectors.ledger import Ledger
from rankwatch.detectors.pace import Pace
from rankwatch.detectors.roster import Roster
from rankwatch.detectors.tally import Tally
from rankwatch.detectors.track import FRESH_SECONDS, Track
from rankwatch.detectors.waits import Blame
from rankwatch.detectors.window import Row, Window
from rankwatch.schema.ending import Ending
from rankwatch.schema.errors import InputError
from rankwatch.schema.inquiry import Sighting
from rankwatch.schema.rank import MAX_RANKS, BlindSpot, RankInfo, RankState
from rankwatch.schema.report import NODE_LOST_SECONDS, GpuReading, NodeReport, Profile, RankReport
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.schema.status import JobPhase, Use

DEAF_SECONDS = 2.0  # A gap this long between ticks means that the hub itself was held up.
DEPARTURE_SECONDS = 2.0  # However soon the job is back, its departures are kept long enough to be judged.
ABSENT_SECONDS = 10.0  # After a restart, most ranks are back within this of each other.
BACKLOG_PART_SECONDS, MAX_BACKLOG_PARTS = 2.0, 16  # Of training. The second bounds the time of one tick.
UNHURRIED_RANKS_PER_SECOND = 2048  # So such work takes the same tenth of a core in a job of any size.


@dataclass(frozen=True)
class Node:
    report: NodeReport  # Without its ranks.
    seen_at: float
    stepped_at: float  # When any of its live ranks last ended a step.
    has_stopped_rank: bool

    def is_fresh(self, now: float) -> bool:
        return now - self.seen_at <= FRESH_SECONDS


class Job:
    @classmethod
    def of_recording(cls, roles: Mapping[int, str], blind_spots: tuple[BlindSpot, ...] = ()) -> "Job":
        """A job that has only rows, which the caller gives to `take`. Ranks may have gaps."""
        job = cls(Settings())
        job.begin_attempt(max(roles) + 1)
        for rank, role in roles.items():
            info = RankInfo(rank=rank, world_size=job.world_size, role=role, blind_spots=blind_spots)
            job.ranks[rank] = Track(info=info, report=RankReport(rank=rank, pid=0), node="", agent="", seen_at=0.0)
        return job

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.now = 0.0  # On the caller's monotonic clock.
        self.world_size = 0
        self.ranks: dict[int, Track] = {}
        self.absent: dict[int, Track] = {}  # Those that a restart has yet to bring back. They are not in `ranks`.
        self.nodes: dict[str, Node] = {}  # By agent.
        self.history = History(0)
        self.window = Window(0)
        self.ledger = Ledger(0)
        self.tally = Tally()
        self.profiles: dict[int, Profile] = {}  # By rank, until the sampler takes them.
        self.inquiries = Inquiries()
        self.departures: dict[int, Departure] = {}  # By rank, until the job trains again.
        self.moves = 0  # Counts the reports in which a rank had got further, or changed in any way.
        # Who waited for whom when last asked, with sightings and without, after the moves and sightings that it was
        # for. It takes 20 µs a rank to find, and in a hang nothing moves.
        self.blames: dict[bool, tuple[int, Mapping[int, Sighting], Blame]] = {}
        self.is_hung = False  # A hang is open.
        self.unheard: set[str] = set()  # The agents that an earlier hub knew, and that have yet to report to this one.
        self.is_over = False  # No more reports are to come.
        self._listening_since = self._advanced_at = -math.inf
        self.replaced: set[tuple[str, int]] = set()  # The agent and pid of processes from earlier attempts.
        self._samples: list[float] = []  # By rank, like the tokens, so that no tick has to visit every track.
        self._tokens: list[float] = []
        self._pace: Pace | None = None
        self._roster: Roster | None = None

    def apply(self, report: NodeReport, now: float) -> bool:
        """Take a report. Returns whether it named a rank that it didn't describe."""
        for rank in report.ranks:
            _check(rank)
        self.now = now
        known = [self._apply_rank(rank, report) for rank in report.ranks]
        read = self.nodes[report.agent].report if report.is_brief and report.agent in self.nodes else report
        self.nodes[report.agent] = Node(
            structs.replace(report, ranks=(), answer=None, captures=(), gpus=read.gpus, links=read.links),
            now,
            now - min([rank.step_age_seconds for rank in report.ranks if rank.alive], default=math.inf),
            RankState.STOPPED in [rank.state for rank in report.ranks],
        )
        if not report.is_brief:
            self.unheard.discard(report.agent)
        if report.answer is not None:
            self.inquiries.take(report.agent, report.answer)
        return not all(known)

    def advance(self, now: float, *, final: bool = False, judge: Callable[[], object] = lambda: None) -> list[Row]:
        """Move the clock on, and return the rows that are newly complete.

        `judge` is called between the parts of a backlog, or a fault that came and went in it would be missed.
        """
        if now - self._advanced_at > DEAF_SECONDS:
            self._listening_since = now
        self.now = self._advanced_at = now
        if final or now - self._listening_since > NODE_LOST_SECONDS:
            self.unheard.clear()
        self.is_over = final or (self.is_over and not any(track.report.alive for track in self.tracks))
        self.inquiries.advance(now)
        if self.departures and self._is_back():
            self.departures = {}
        if final and self.absent:
            self.ranks, self.absent = self.ranks | self.absent, {}
            self._pace = self._roster = None
        elif self.departures and self.replaced and not self.is_over:
            self._miss_ranks()
        rows = [replace(row, earlier_steps=self.roster.earlier_steps) for row in self.history.advance(now, final=final)]
        if self.roster.profiled_steps:
            rows = [replace(row, profiled=self.roster.is_profiled(row.step - row.steps + 1, row.step)) for row in rows]
        seconds = [float(np.fmax.reduce(row.values[:, Column.SECONDS], initial=0)) * row.steps for row in rows]
        part_seconds, unjudged = max(BACKLOG_PART_SECONDS, sum(seconds) / MAX_BACKLOG_PARTS), 0.0
        for row, taken in zip(rows, seconds, strict=True):
            if unjudged >= part_seconds:
                unjudged = 0.0
                judge()
            unjudged += taken
            self.take(row)
            self.tally.add(row)
            self.tally.meter.add(row, self.roster)
            for track in self.tracks if row.profiled else ():
                track.leave_out(row.values[track.rank] * row.steps)
        samples, tokens = (self.roster.count_by_rank(np.array(own)) for own in (self._samples, self._tokens))
        self.tally.samples, self.tally.tokens = max(self.tally.samples, samples), max(self.tally.tokens, tokens)
        return rows

    @property
    def unhurried_seconds(self) -> int:
        """How often to do what visits every rank and can wait. In all but a large job it is 0, for every time."""
        return self.world_size // UNHURRIED_RANKS_PER_SECOND

    def silent_seconds(self, track: Track) -> float:
        """For how long its agent has said nothing while the hub was there to hear."""
        return self.now - max(track.seen_at, self._listening_since)

    def card_of(self, track: Track) -> GpuReading | None:
        """The last reading of a rank's GPU."""
        cards = self.nodes[track.agent].report.gpus if track.agent in self.nodes else ()
        return next((card for card in cards if card.index == track.report.gpu), None)

    def heard_agents(self) -> list[str]:
        return list({track.agent for track in self.tracks if track.report.alive and track.is_fresh(self.now)})

    def take(self, row: Row) -> None:
        self.window.append(row)
        self._pace = None

    def begin_attempt(self, world_size: int) -> None:
        self.world_size = world_size
        self.history, self.window = History(world_size), Window(world_size)
        self.ledger = Ledger(world_size)
        self._samples, self._tokens = [0.0] * world_size, [0.0] * world_size
        for track in self.ranks.values():
            self._note_work(track)
        self._pace = self._roster = None

    @property
    def pace(self) -> Pace:
        if self._pace is None:
            self._pace = Pace(self.window, self.roster.indices)
        return self._pace

    @property
    def roster(self) -> Roster:
        if self._roster is None:
            tracks = [self.ranks[rank] for rank in range(self.world_size) if rank in self.ranks]
            self._roster = Roster(tracks, self.world_size, dict(self.settings.layout))
        return self._roster

    @property
    def tracks(self) -> list[Track]:
        return self.roster.tracks

    @property
    def phase(self) -> JobPhase:
        states = {track.report.state for track in self.tracks}
        if states == {RankState.FINISHED}:
            return JobPhase.FINISHED
        if RankState.FAILED in states:
            return JobPhase.FAILED
        return JobPhase.RUNNING if any(track.steps for track in self.tracks) else JobPhase.STARTING

    def _apply_rank(self, report: RankReport, node: NodeReport) -> bool:
        if (node.agent, report.pid) in self.replaced:
            return True
        track = self.ranks.get(report.rank)
        if track is None or (track.agent, track.report.pid) != (node.agent, report.pid):
            if report.info is None:
                return False
            if track is None and report.rank in self.absent:
                track = self.ranks[report.rank] = self.absent.pop(report.rank)
            if track is None:
                track = Track(info=report.info, report=report, node=node.node, agent=node.agent, seen_at=self.now)
                self.ranks[report.rank] = track
            else:
                self._restart(track)
            if report.info.world_size != self.world_size:
                self.begin_attempt(report.info.world_size)
        if report.info is not None:
            track.info = report.info
            self._pace = self._roster = None
        track.node, track.agent, track.seen_at = node.node, node.agent, self.now
        self.moves += report.info is not None or _position(report) != _position(track.report)
        track.report = structs.replace(report, info=None, records=(), checks=(), newest=None, profile=None)
        if report.ending is not None:
            self._see_off(track, report.ending)
        if report.profile is not None:
            self.profiles[report.rank] = report.profile
        track.worked_at = max(track.worked_at, self.now - (0.0 if report.working else report.mark_age_seconds))
        if report.rank < self.world_size:
            if report.checks:
                self.ledger.add(report.rank, track.info.role, report.checks, self.now)
            for record in report.records:
                track.take_first(record)
                self.history.add(report.rank, record, self.now)
        if newest := report.newest or (report.records and report.records[-1]):
            if not track.latest[Column.SECONDS] and not track.latest.any():  # The first test is the quick one.
                self._charge_startup(track, report, newest.totals[Column.SECONDS])
            track.take_newest(newest)
            self._note_work(track)
        return True

    def _note_work(self, track: Track) -> None:
        if (rank := track.rank) < self.world_size:
            self._samples[rank], self._tokens[rank] = track.total(Column.SAMPLES), track.total(Column.TOKENS)

    def _see_off(self, track: Track, ending: Ending) -> None:
        known = self.departures.get(track.rank)
        if known is not None and known.process == (track.agent, track.report.pid):
            if (known.ending.failure, known.ending.signal, known.ending.status, known.report.state) != (
                ending.failure,
                ending.signal,
                ending.status,
                track.report.state,
            ):
                self.departures[track.rank] = replace(known, report=track.report, ending=ending)
            return
        if self.replaced:  # A later attempt has ended too.
            self.departures = {rank: end for rank, end in self.departures.items() if not self._is_past(end)}
        self.departures[track.rank] = Departure(
            report=track.report,
            ending=ending,
            node=track.node,
            agent=track.agent,
            at=self.now - ending.age_seconds,
            heard_at=self.now,
            in_hang=self.is_hung,
            gpu=self.card_of(track),  # The last reading before the end still shows the rank's memory.
        )

    def _miss_ranks(self) -> None:
        """A rank that ended before the others began again is as unknown as one that has yet to start at all."""
        alive = [track for track in self.tracks if track.report.alive]
        if not alive or any(track.report.steps for track in alive):
            return
        began_at = min(track.seen_at - track.report.process_age_seconds for track in alive)
        ends = [end for end in self.departures.values() if end.at < began_at and not self._is_past(end)]
        if ends and self.now - max(began_at, *(end.heard_at for end in ends)) > ABSENT_SECONDS:
            self.replaced.update(end.process for end in ends)
            self.absent |= {end.rank: self.ranks.pop(end.rank) for end in ends}
            self.moves += 1
            self.begin_attempt(self.world_size)

    def _is_past(self, end: Departure) -> bool:
        return end.process in self.replaced or end.rank >= self.world_size

    def _is_back(self) -> bool:
        judged = (
            self._is_past(end) and self.now - end.heard_at > DEPARTURE_SECONDS for end in self.departures.values()
        )
        return all(judged) and all(track.report.steps for track in self.tracks)

    def _charge_startup(self, track: Track, report: RankReport, step_seconds: float) -> None:
        """All up to the first step: since the process began, or since the last step of the one that it replaces."""
        since = report.process_age_seconds if track.lost_at is None else self.now - track.lost_at
        use = Use.STARTUP if track.lost_at is None else Use.RESTARTS
        self.tally.charge(use, since - report.step_age_seconds - step_seconds)

    def _restart(self, track: Track) -> None:
        if track.latest.any() and math.isfinite(track.seen_at):
            track.lost_at = self.now - track.step_age(self.now)
        self.replaced.add((track.agent, track.report.pid))
        if track.latest[Column.STEP] and all(other.latest[Column.STEP] for other in self.tracks):
            self.begin_attempt(self.world_size)
        track.restart()


def _position(report: RankReport) -> tuple[object, ...]:
    return report.steps, report.sequences, report.waiting_in, report.state, report.pid


def _check(report: RankReport) -> None:
    info = report.info
    if info is not None and not (0 <= report.rank == info.rank < info.world_size <= MAX_RANKS):
        raise InputError(f"rank {report.rank} of {info.world_size} is no rank of a job of at most {MAX_RANKS:,}")
    for record in (*report.records, report.newest):
        if record is not None and not (len(record.totals) == Column.SIZE and 0 <= sum(record.totals) < 2**62):
            raise InputError("a step record is malformed: do all nodes have the same release of rankwatch?")
