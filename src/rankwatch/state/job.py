"""The state of a job, built from its agents' reports."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rankwatch.schema.rank import BlindSpot, RankInfo, RankState
from rankwatch.schema.report import NODE_LOST_SECONDS, GpuReading, NodeReport, RankReport
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.schema.status import JobPhase, Use
from rankwatch.state.attempt import Attempt, Belongs
from rankwatch.state.broker import Broker
from rankwatch.state.check_results import CheckResults
from rankwatch.state.curves import Curves
from rankwatch.state.job_totals import JobTotals
from rankwatch.state.node import Node, validate
from rankwatch.state.peer_groups import PeerGroups, trains
from rankwatch.state.rank_exit import RankExit
from rankwatch.state.rank_record import RankRecord, seconds_without_a_step, without_steps
from rankwatch.state.step_aligner import StepAligner
from rankwatch.state.step_times import StepTimes
from rankwatch.state.window import Batch, Row, Window, batches, parts_of

HUB_PAUSE_SECONDS = 2.0  # A gap this long between ticks means that the hub itself was paused, and not the agents.
KEEP_EXITS_SECONDS = 2.0  # After a restart, rank exits are kept at least this long, so that detectors see them.
SURVIVOR_SECONDS = 10.0  # A rank that still runs this long into the next attempt was not restarted with the others.
# A backlog of rows is judged in parts of this much training time. The cap on parts bounds the time of one tick.
BACKLOG_PART_SECONDS, MAX_BACKLOG_PARTS = 2.0, 16
# Work that visits every rank is limited to this rate, so that it takes about a tenth of a core at any job size.
FULL_SCAN_RANKS_PER_SECOND = 2048


class Job:
    """The state that survives restarts: nodes, totals and each rank's counters. The rest is in `attempt`."""

    @classmethod
    def of_recording(cls, roles: Mapping[int, str], blind_spots: tuple[BlindSpot, ...] = ()) -> "Job":
        """A job for recorded steps, with no agents. The caller adds rows with `take`. Rank numbers may have gaps."""
        job = cls(Settings())
        job.attempt = Attempt(max(roles) + 1)
        for rank, role in roles.items():
            info = RankInfo(rank=rank, world_size=job.world_size, role=role, blind_spots=blind_spots)
            job.ranks[rank] = RankRecord(info=info, report=RankReport(rank=rank, pid=0), node="", agent="", seen_at=0.0)
        return job

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.now = 0.0  # On the caller's monotonic clock.
        self.attempt = Attempt(0)
        self.absent: dict[int, RankRecord] = {}  # Ranks of earlier attempts that are not in this one, or not yet.
        self.nodes: dict[str, Node] = {}  # By agent.
        self.totals = JobTotals()
        self.curves = Curves()  # The loss, the gradient norm and logged values. The hub adds to them.
        self.broker = Broker()
        self.change_count = 0  # Goes up whenever a rank advances or changes state. Caches compare it.
        self.awaited_agents: set[str] = set()  # After a hub restart, the agents that haven't reported yet.
        self.is_over = False  # No more reports are to come.
        # Set when steps of inference turn out to have been an evaluation before training. The hub clears it.
        self.has_withdrawn_steps = False
        # The last attempt, kept until the job trains again so that its end can be explained.
        self._previous: Attempt | None = None
        self._last_rows: list[Row] = []  # The steps that were still incomplete when their attempt ended.
        self._listening_since = self._advanced_at = -math.inf
        self._step_times: StepTimes | None = None
        self._peer_groups: PeerGroups | None = None

    def apply(self, report: NodeReport, now: float) -> bool:
        """Apply an agent's report. Returns whether the agent must send it again, with each rank's `RankInfo`."""
        for rank in report.ranks:
            validate(rank)
        self.now = now
        is_first_since_takeover = report.agent in self.awaited_agents and report.agent not in self.nodes
        known = [not is_first_since_takeover and self._apply_rank(rank, report) for rank in report.ranks]
        ranks = self.attempt.ranks
        own = [rank for rank in report.ranks if rank.rank in ranks and ranks[rank.rank].is_process(report.agent, rank)]
        if self.attempt.trains:
            own = [without_steps(rank) if ranks[rank.rank].info.infers else rank for rank in own]
        self.nodes[report.agent] = Node.of(report, own, self.nodes.get(report.agent), now)
        if all(known) and not report.omits_hardware:
            self.awaited_agents.discard(report.agent)
        if report.samples is not None:
            self.totals.keep_samples(report.agent, report.samples)
        self.broker.take(report.agent, report.answers, now)
        return not all(known)

    def advance(self, now: float, *, final: bool = False, judge: Callable[[], object] | None = None) -> list[Row]:
        """Advance the clock, and return the rows that are newly complete.

        If many rows arrive at once, `judge` is called between parts of them. Otherwise a fault that began and ended
        within that backlog would be missed.
        """
        if now - self._advanced_at > HUB_PAUSE_SECONDS:
            self._listening_since = now
        self.now = self._advanced_at = now
        if final or now - self._listening_since > NODE_LOST_SECONDS:
            self.awaited_agents.clear()
        self.is_over = final or (self.is_over and not any(record.report.alive for record in self.rank_records))
        self.broker.advance(now)
        if self._previous is not None and self._has_recovered(self._previous):
            self._previous = None
        if final:  # The summary covers the ranks that the last restart didn't bring back.
            for rank in [rank for rank, own in self.absent.items() if rank < self.world_size and not own.report.alive]:
                self._admit(self.absent[rank])
        agents = self.peer_groups.agents
        self.nodes = {agent: node for agent, node in self.nodes.items() if agent in agents or node.is_fresh(now)}
        rows = self._complete_rows(final=final)
        parts = [part for part, _ in parts_of(rows, BACKLOG_PART_SECONDS, MAX_BACKLOG_PARTS)] if judge else [rows]
        for index, part in enumerate(parts):
            if index and judge:
                judge()
            for batch in batches(part):
                self._extend(batch)
                self._count(batch)
        self._count_work()
        rows, self._last_rows = self._last_rows + rows, []
        return rows

    def resume(self, attempt: Attempt, absent: dict[int, RankRecord], job_totals: JobTotals) -> None:
        """Continue from the state that an earlier hub saved."""
        self.attempt, self.absent, self.totals = attempt, absent, job_totals
        self.awaited_agents = {record.agent for record in attempt.ranks.values() if record.report.alive}
        self._step_times = self._peer_groups = None

    def take(self, row: Row) -> None:
        """Add a completed row to the window."""
        self._extend(Batch([row]))

    @property
    def world_size(self) -> int:
        return self.attempt.world_size

    @property
    def ranks(self) -> dict[int, RankRecord]:
        return self.attempt.ranks

    @property
    def aligner(self) -> StepAligner:
        return self.attempt.aligner

    @property
    def window(self) -> Window:
        return self.attempt.window

    @property
    def check_results(self) -> CheckResults:
        return self.attempt.check_results

    @property
    def is_hung(self) -> bool:
        return self.attempt.is_hung

    @is_hung.setter
    def is_hung(self, value: bool) -> None:
        self.attempt.is_hung = value

    @property
    def rank_exits(self) -> dict[int, RankExit]:
        """The ranks that have ended, by rank. After a restart they are the last attempt's, until the job trains."""
        return self.attempt.rank_exits or (self._previous or self.attempt).rank_exits

    @property
    def step_times(self) -> StepTimes:
        if self._step_times is None:
            self._step_times = StepTimes(self.window, self.peer_groups.indices)
        return self._step_times

    @property
    def peer_groups(self) -> PeerGroups:
        if self._peer_groups is None:
            ranks = self.ranks
            self._peer_groups = PeerGroups(
                [ranks[rank] for rank in sorted(ranks)], self.world_size, dict(self.settings.layout)
            )
        return self._peer_groups

    @property
    def rank_records(self) -> list[RankRecord]:
        return self.peer_groups.rank_records

    @property
    def phase(self) -> JobPhase:
        states = {record.report.state for record in self.rank_records}
        if states == {RankState.FINISHED}:
            return JobPhase.FINISHED
        if RankState.FAILED in states:
            return JobPhase.FAILED
        return JobPhase.RUNNING if any(record.steps for record in self.rank_records) else JobPhase.STARTING

    @property
    def full_scan_seconds(self) -> int:
        """The interval for work that visits every rank and isn't urgent. It is 0 (every time) except in large jobs."""
        return self.world_size // FULL_SCAN_RANKS_PER_SECOND

    def silent_seconds(self, record: RankRecord) -> float:
        """How long a rank's agent has been silent, not counting time in which the hub was down or paused."""
        return self.now - max(record.seen_at, self._listening_since)

    def card_of(self, record: RankRecord) -> GpuReading | None:
        """The last reading of a rank's GPU."""
        cards = self.nodes[record.agent].report.gpus if record.agent in self.nodes else ()
        return next((card for card in cards if card.index == record.report.gpu), None)

    def heard_agents(self) -> list[str]:
        """The agents that have live ranks and have reported recently."""
        return list({record.agent for record in self.rank_records if record.report.alive and record.is_fresh(self.now)})

    def _apply_rank(self, report: RankReport, node: NodeReport) -> bool:
        """Apply one rank's report. Returns False if its `RankInfo` is needed first."""
        rank_record = self.attempt.ranks.get(report.rank)
        if rank_record is None or not rank_record.is_process(node.agent, report):
            return self._apply_unknown_process(report, node)
        if report.info is not None and trains(report.info) and not self.attempt.trains:
            self._begin_training()
        if self.attempt.trains and (report.info or rank_record.info).infers:
            report = without_steps(report)
        if not self._update(rank_record, report):
            return False
        if report.ending is not None:
            self.attempt.record_exit(rank_record, report.ending, self.now, self.card_of(rank_record))
        newest = report.newest or (report.records[-1] if report.records else None)
        if newest is not None and not rank_record.has_totals:
            self._charge_startup(rank_record, report, newest.totals[Column.SECONDS])
        self.attempt.add_steps(rank_record, report, newest, self.now)
        return True

    def _begin_training(self) -> None:
        attempt = self.attempt
        if attempt.begin_training():
            self.has_withdrawn_steps = True
            self.totals = self.totals if attempt.earlier_steps else JobTotals()
            self.totals.samples, self.totals.tokens = attempt.earlier_samples, attempt.earlier_tokens

    def _apply_unknown_process(self, report: RankReport, node: NodeReport) -> bool:
        """Handle a process that isn't in the current attempt: an absent rank, an earlier process or a new one."""
        if (record := self.absent.get(report.rank)) is not None and record.is_process(node.agent, report):
            return self._apply_absent(record, report, node)
        process = node.agent, report.pid, report.started_ticks
        if process in self.attempt.ignored:
            return True
        if report.info is None:
            return False
        belongs = self.attempt.classify(report, report.info, self.now)
        started_at = self.now - report.process_age_seconds
        if belongs is Belongs.EARLIER:
            self.attempt.ignored.add(process)
            return True
        if belongs is Belongs.LATER:
            self._begin(self.attempt.successor(report.info, started_at))
        record = RankRecord(
            info=report.info, report=report, node=node.node, agent=node.agent, seen_at=self.now, started_at=started_at
        )
        if (earlier := self.absent.get(report.rank)) is not None:
            record.carry_over(earlier)
            if earlier.is_described:  # Otherwise it may yet turn out to be the newer of the two.
                self.attempt.ignored.add(earlier.process)
        self._admit(record)
        return self._apply_rank(report, node)

    def _apply_absent(self, rank_record: RankRecord, report: RankReport, node: NodeReport) -> bool:
        """Handle a report from an absent rank.

        Its steps are ignored, but its exit may explain the restart. It rejoins if it turns out to be part of the
        current attempt.
        """
        if not self._update(rank_record, report):
            return False
        attempt = self.attempt
        survives = report.alive and self.now - attempt.started_at > SURVIVOR_SECONDS
        if attempt.includes(rank_record) or (survives and rank_record.info.world_size == attempt.world_size):
            self._admit(rank_record)
        elif report.ending is not None and self._previous is not None and report.rank in self._previous.ranks:
            self._previous.record_exit(rank_record, report.ending, self.now, self.card_of(rank_record))
        return True

    def _update(self, record: RankRecord, report: RankReport) -> bool:
        """Store a report in its record. Returns False if the rank's `RankInfo` is needed first."""
        if report.info is not None:
            if not record.is_described:
                record.started_at, record.is_described = self.now - report.process_age_seconds, True
                if self.ranks.get(report.rank) is record:
                    self.attempt.started_at = min(self.attempt.started_at, record.started_at)
            record.info = report.info
            self._step_times = self._peer_groups = None
        elif not record.is_described:
            return False
        self.change_count += record.take_report(report, self.now) or report.info is not None
        return True

    def _admit(self, record: RankRecord) -> None:
        self.absent.pop(record.rank, None)
        self.ranks[record.rank] = record
        self.change_count += 1
        self._step_times = self._peer_groups = None

    def _begin(self, attempt: Attempt) -> None:
        """Replace the current attempt. Its ranks are absent until their new processes report."""
        for batch in batches(self._complete_rows(final=True)):
            self._count(batch)
            self._last_rows += batch.rows
        self._count_work()
        if self.is_hung:
            ended = [record for rank, record in self.ranks.items() if rank not in attempt.ranks]
            self.totals.meter.add_pause(seconds_without_a_step(ended) - self.totals.usual_step_seconds)
        attempt.earlier_samples, attempt.earlier_tokens = self.totals.samples, self.totals.tokens
        for rank, record in self.ranks.items():
            if rank not in attempt.ranks:
                record.note_last_step(self.now)
                self.absent[rank] = record
        for rank, record in self.absent.items():
            if rank >= attempt.world_size:  # The job has shrunk, so this rank loses no time to the restart.
                record.lost_at = None
        self._previous, self.attempt = self.attempt, attempt
        self.awaited_agents.clear()
        self._step_times = self._peer_groups = None

    def _complete_rows(self, *, final: bool) -> list[Row]:
        """Take the newly complete rows from the aligner."""
        groups, earlier_steps = self.peer_groups, self.attempt.earlier_steps
        rows = self.aligner.advance(self.now, final=final, drifting=groups.infers)
        if not (earlier_steps or groups.profiled_steps):
            return rows
        profiled = (groups.is_profiled(row.step - row.steps + 1, row.step) for row in rows)
        return [
            replace(row, earlier_steps=earlier_steps, profiled=own) for row, own in zip(rows, profiled, strict=True)
        ]

    def _extend(self, batch: Batch) -> None:
        self.window.extend(batch)
        self._step_times = None

    def _count(self, batch: Batch) -> None:
        self.totals.critical_path.add_batch(batch)
        self.totals.add(batch)
        self.totals.meter.add(batch, self.peer_groups)
        for row in batch.rows:
            for record in self.rank_records if row.profiled else ():
                record.leave_out(row.values[record.rank] * row.steps)

    def _count_work(self) -> None:
        """Update the job's totals of samples and tokens. They never go down, since they are exported as counters."""
        attempt, job_totals = self.attempt, self.totals
        samples, tokens = (self.peer_groups.count_by_rank(np.array(own)) for own in (attempt.samples, attempt.tokens))
        job_totals.samples = max(job_totals.samples, attempt.earlier_samples + samples)
        job_totals.tokens = max(job_totals.tokens, attempt.earlier_tokens + tokens)

    def _has_recovered(self, previous: Attempt) -> bool:
        """Whether the job trains again, and the detectors have had time to explain why it was restarted."""
        judged = (self.now - end.heard_at > KEEP_EXITS_SECONDS for end in previous.rank_exits.values())
        return all(record.report.steps for record in self.rank_records) and all(judged)

    def _charge_startup(self, record: RankRecord, report: RankReport, step_seconds: float) -> None:
        """Count the time before a process's first step as startup or, if it replaces another, as a restart.

        Startup runs from the process's start, and a restart from the replaced process's last step.
        """
        since = report.process_age_seconds if record.lost_at is None else self.now - record.lost_at
        use = Use.STARTUP if record.lost_at is None else Use.RESTARTS
        self.totals.charge(use, since - report.step_age_seconds - step_seconds)
