"""One attempt of a job: the processes that a launcher started together, and everything known about their steps.

A restart or a resize creates a new `Attempt`, so no state leaks from the previous one. Launchers don't number their
attempts the same way on every node, so processes are assigned to attempts by their start times.
"""

import math
from dataclasses import replace
from enum import Enum, auto

from rankwatch.schema.ending import Ending
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.ras import RasReport
from rankwatch.schema.report import GpuReading, RankReport, StepRecord
from rankwatch.schema.slot import Column
from rankwatch.schema.stack_request import RankSnapshot
from rankwatch.state.check_results import CheckResults
from rankwatch.state.lineage import Resumption
from rankwatch.state.loader_loads import LoaderLoads
from rankwatch.state.rank_exit import ExitKind, RankExit
from rankwatch.state.rank_record import Process, RankRecord
from rankwatch.state.step_aligner import LATE_SECONDS, STEPLESS_SECONDS, StepAligner
from rankwatch.state.window import Window

START_SKEW_SECONDS = 30.0  # Launchers start their ranks within this of each other, once the rendezvous has ended.


class Belongs(Enum):
    """Whether a process is part of this attempt, an earlier one or a later one."""

    EARLIER = auto()
    HERE = auto()
    LATER = auto()


class Attempt:
    def __init__(self, world_size: int, started_at: float = 0.0) -> None:
        self.world_size = world_size
        self.started_at = started_at  # The start time of the first of its processes that the hub saw.
        self.earliest_start = -math.inf  # A process that was started before this is of an earlier attempt.
        self.ranks: dict[int, RankRecord] = {}
        self.ignored: set[Process] = set()  # Processes of earlier attempts, which agents may still report.
        self.aligner = StepAligner(world_size)
        self.window = Window(world_size)
        self.check_results = CheckResults(world_size)
        self.snapshots: dict[int, RankSnapshot] = {}  # What each rank was doing, when asked in the present hang.
        self.ras: RasReport | None = None  # What NCCL's RAS said in the present hang.
        self.awaits_snapshots = False
        self.loader_loads = LoaderLoads()
        self.rank_exits: dict[int, RankExit] = {}  # By rank.
        self.broken_detectors: set[str] = set()  # The names of detectors that have raised.
        self.trains = False  # Whether any rank does. The steps of ranks that only run inference then don't count.
        self.is_hung = False  # A hang is open.
        self.resumption: Resumption | None = None  # Set if it resumed from a checkpoint whose save was seen.
        # Counts by rank, kept in lists so that a tick can add them up without reading every rank's record.
        self.samples, self.tokens = [0.0] * world_size, [0.0] * world_size
        self.earlier_steps, self.earlier_samples, self.earlier_tokens = 0, 0.0, 0.0  # Totals of earlier attempts.

    def add_steps(self, rank_record: RankRecord, report: RankReport, newest: StepRecord | None, now: float) -> None:
        """Add a report's checks and step records, and update the rank's totals from `newest`."""
        rank = report.rank
        is_done = not report.alive or report.leaving or (report.waiting_in and report.mark_age_seconds > LATE_SECONDS)
        self.aligner.on_its_way[rank] = not is_done and report.step_age_seconds < STEPLESS_SECONDS
        if report.checks:
            self.check_results.add(rank, rank_record.info.role, report.checks, now)
        for record in report.records:
            rank_record.take_first(record)
            self.aligner.add(rank, record, now)
        if newest is not None:
            before = rank_record.latest
            rank_record.take_newest(newest)
            self.samples[rank] += rank_record.latest.item(Column.SAMPLES) - before.item(Column.SAMPLES)
            self.tokens[rank] += rank_record.latest.item(Column.TOKENS) - before.item(Column.TOKENS)

    def begin_training(self) -> bool:
        """Note that a rank trains. Any steps of inference so far are withdrawn. Returns whether there were any."""
        self.trains = True
        inferred = [record for record in self.ranks.values() if record.info.infers and record.has_totals]
        for record in inferred:
            record.forget_steps()
            self.samples[record.rank] = self.tokens[record.rank] = 0.0
        if inferred:
            self.aligner, self.window = StepAligner(self.world_size), Window(self.world_size)
        return bool(inferred)

    def record_exit(self, rank_record: RankRecord, ending: Ending, now: float, gpu: GpuReading | None) -> None:
        """Record that a rank has ended, or update the record when more is known of how.

        `gpu` is the last reading before the exit, which still shows the rank's memory.
        """
        if (known := self.rank_exits.get(rank_record.rank)) is None:
            self.rank_exits[rank_record.rank] = RankExit(
                report=rank_record.report,
                ending=ending,
                node=rank_record.node,
                agent=rank_record.agent,
                at=now - ending.age_seconds,
                heard_at=now,
                in_hang=self.is_hung,
                gpu=gpu,
            )
        elif (known.report.state, known.ending.failure, known.ending.signal, known.ending.status) != (
            rank_record.report.state,
            ending.failure,
            ending.signal,
            ending.status,
        ):
            self.rank_exits[rank_record.rank] = replace(known, report=rank_record.report, ending=ending)

    def classify(self, report: RankReport, info: RankInfo, now: float) -> Belongs:
        """Decide which attempt a process is part of, when the hub first sees it."""
        started_at = now - report.process_age_seconds
        if not self.world_size:
            return Belongs.LATER
        if (current := self.ranks.get(report.rank)) is not None:
            # Two processes have had this rank. After a hub restart, the known one's start time is only an upper bound
            # until its agent reports, so a live newcomer is taken to be the later one.
            is_older = started_at < current.started_at and (current.is_described or not report.alive)
            return Belongs.EARLIER if is_older else Belongs.LATER
        if info.world_size != self.world_size:
            return Belongs.EARLIER if started_at < self.started_at else Belongs.LATER
        ended_before = report.ending is not None and now - report.ending.age_seconds < self.started_at
        if started_at < self.earliest_start or (ended_before and any(own.report.alive for own in self.ranks.values())):
            return Belongs.EARLIER
        follows_failure = any(
            end.at < started_at and end.kind is not ExitKind.FINISHED for end in self.rank_exits.values()
        )
        return Belongs.LATER if follows_failure and report.alive else Belongs.HERE

    def successor(self, info: RankInfo, started_at: float) -> "Attempt":
        """Create the next attempt, for a process that `classify` found to be later.

        Ranks that were started along with that process, but first put in this attempt, move to the new one.
        """
        current = self.ranks.get(info.rank)
        before = current.started_at if current else self.started_at
        new = Attempt(info.world_size, started_at)
        if self.world_size:
            new.earliest_start = (before + started_at) / 2 if before <= started_at else started_at - START_SKEW_SECONDS
        new.ranks = {
            rank: record for rank, record in self.ranks.items() if record is not current and new.includes(record)
        }
        ended = [record.report.steps for rank, record in self.ranks.items() if rank not in new.ranks]
        new.earlier_steps = self.earlier_steps + max([self.aligner.step, *ended])
        return new

    def includes(self, record: RankRecord) -> bool:
        """Whether a known process was started with this attempt."""
        fits = record.is_described and record.info.world_size == self.world_size
        is_bounded = math.isfinite(self.earliest_start)  # A restarted hub doesn't know the bound.
        return fits and record.report.alive and is_bounded and record.started_at > self.earliest_start
