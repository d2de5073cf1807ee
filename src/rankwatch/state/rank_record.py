"""What is known of one rank, across the processes that have had that rank."""

import math
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
from msgspec import structs

from rankwatch.schema.finding import Place
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.report import RankReport, StepRecord
from rankwatch.schema.slot import Column
from rankwatch.state.window import Floats

RECENT_SECONDS = 10.0  # "Recent" figures cover between one and two of these.
FRESH_SECONDS = 5.0  # Longer than two report intervals even in the largest job, so one lost report is fine.

Process = tuple[str, int, int]  # Its agent, its pid, and its start in its node's clock ticks.


def _position(report: RankReport) -> tuple[object, ...]:
    return report.steps, report.sequences, report.waiting_in, report.state


def without_steps(report: RankReport) -> RankReport:
    return structs.replace(report, steps=0, step_age_seconds=report.process_age_seconds, records=(), newest=None)


def _zeros() -> Floats:
    return np.zeros(Column.SIZE)


@dataclass(kw_only=True, eq=False, slots=True)
class RankRecord:
    info: RankInfo
    report: RankReport
    node: str
    agent: str
    seen_at: float
    started_at: float = 0.0  # When its process started.
    is_described: bool = True  # False while `info` and `started_at` are only what an earlier hub saved.
    worked_at: float = -np.inf  # When a hook last ran, or the agent last saw a sign of work.
    lost_at: float | None = None  # When the process before this one ended its last step.
    rates: tuple[float, ...] = ()
    latest: Floats = field(default_factory=_zeros)  # This process's totals.
    carried: Floats = field(default_factory=_zeros)  # The totals of earlier processes with this rank.
    carried_bytes: tuple[int, ...] = ()  # Their `collective_bytes`.
    # The totals of each process's first step and of profiled steps, which averages leave out.
    warm_up: Floats = field(default_factory=_zeros)
    # Two earlier copies of `latest`. `recent` is measured from the older.
    _anchors: tuple[Floats, Floats] | None = None

    @property
    def rank(self) -> int:
        return self.info.rank

    @property
    def process(self) -> Process:
        return self.agent, self.report.pid, self.report.started_ticks

    def is_process(self, agent: str, report: RankReport) -> bool:
        own = self.report
        return own.pid == report.pid and own.started_ticks == report.started_ticks and self.agent == agent

    @property
    def place(self) -> Place:
        return Place(self.rank, self.node or None, self.report.gpu)

    @property
    def totals(self) -> Floats:
        return self.carried + self.latest

    def total(self, column: int) -> float:
        return float(self.carried.item(column) + self.latest.item(column))

    @property
    def steps(self) -> int:
        return int(self.carried[Column.STEP]) + self.report.steps

    @property
    def collective_bytes(self) -> tuple[int, ...]:
        """The bytes of each of `COLLECTIVES`, over all the rank's processes."""
        own = self.report.collective_bytes
        return tuple(map(sum, zip_longest(self.carried_bytes, own, fillvalue=0))) if self.carried_bytes else own

    def labelled_rates(self) -> list[tuple[tuple[str, int], float]]:
        """The known learning rates, as `((optimizer, group), rate)`."""
        return [pair for pair in zip(self.info.rate_labels, self.rates, strict=False) if math.isfinite(pair[1])]

    def is_fresh(self, now: float) -> bool:
        """Whether the record is up to date: its agent reported recently, or the process has ended."""
        return now - self.seen_at <= FRESH_SECONDS or not self.report.alive

    def step_age(self, now: float) -> float:
        return self.report.step_age_seconds + now - self.seen_at

    def whole_run(self) -> Floats:
        """The totals without the first step and profiled steps, which are unusually slow."""
        totals = self.totals
        return totals - self.warm_up if totals[Column.STEP] > self.warm_up[Column.STEP] else totals

    def recent(self) -> Floats:
        """The totals of the last 10 to 20 seconds of training, or of the whole run if no step has ended since."""
        if self._anchors is None or self.latest[Column.STEP] <= self._anchors[0][Column.STEP]:
            return self.whole_run()
        return self.latest - self._anchors[0]

    @property
    def has_totals(self) -> bool:
        return bool(self.latest.item(Column.SECONDS) or self.latest.any())  # The first test is the quick one.

    def take_report(self, report: RankReport, now: float) -> bool:
        """Store a report, and return whether the rank has advanced or changed state."""
        moved = _position(report) != _position(self.report)
        self.report = structs.replace(report, info=None, records=(), checks=(), newest=None)
        self.seen_at = now
        self.worked_at = max(self.worked_at, now - (0.0 if report.working else report.mark_age_seconds))
        return moved

    def note_last_step(self, now: float) -> None:
        """Remember when its last step ended. Called when its attempt ends, to count the time lost to the restart."""
        if self.has_totals and math.isfinite(self.seen_at):
            self.lost_at = now - self.step_age(now)

    def carry_over(self, earlier: "RankRecord") -> None:
        """Carry over the totals of the process that had this rank before."""
        self.carried, self.warm_up, self.rates = earlier.totals, earlier.warm_up, earlier.rates
        self.lost_at, self.carried_bytes = earlier.lost_at, earlier.collective_bytes

    def forget_steps(self) -> None:
        """Go back to before this process's first step."""
        self.report, self.latest, self._anchors = without_steps(self.report), _zeros(), None
        if not self.carried.any():
            self.warm_up = _zeros()

    def leave_out(self, totals: Floats) -> None:
        """Exclude profiled steps from the averages, and restart the recent figures."""
        self.warm_up = self.warm_up + np.nan_to_num(totals)
        self._anchors = (self.latest, self.latest)

    def take_first(self, record: StepRecord) -> None:
        """If this record is the process's first step, count it as warm-up."""
        if record.totals[Column.STEP] == 1 and not self.latest[Column.STEP]:
            self.warm_up = self.warm_up + record.totals
            self._anchors = (np.array(record.totals),) * 2

    def take_newest(self, record: StepRecord) -> None:
        self.latest, self.rates = np.maximum(self.latest, np.fromiter(record.totals, float, Column.SIZE)), record.rates
        if self._anchors is None:
            self._anchors = (self.latest, self.latest)
        elif self.latest.item(Column.SECONDS) - self._anchors[1].item(Column.SECONDS) >= RECENT_SECONDS:
            self._anchors = (self._anchors[1], self.latest)


def seconds_without_a_step(records: list[RankRecord]) -> float:
    """The time from the last step until the ranks were last seen alive.

    It stops growing when they or their agents end.
    """
    # A hub that has just restarted has heard from no rank yet, and uses the saved reports.
    heard = [record for record in records if math.isfinite(record.seen_at)]
    reports = [(record.seen_at, record.report) for record in heard] or [(0.0, record.report) for record in records]
    stepped_at = max((at - report.step_age_seconds for at, report in reports), default=0.0)
    alive_at = max((at - (report.ending.age_seconds if report.ending else 0) for at, report in reports), default=0.0)
    return max(alive_at - stepped_at, 0.0)
