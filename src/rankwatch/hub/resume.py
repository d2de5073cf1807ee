"""The state that a restarted hub needs to go on where the last one stopped. It is not part of the run folder's format.

It holds no monotonic time, since the next hub may run on another node.
"""

from dataclasses import dataclass

import numpy as np

from rankwatch.schema.finding import Kind
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.report import RankReport
from rankwatch.schema.slot import RECORD_NAMES
from rankwatch.state.attempt import Attempt
from rankwatch.state.job import Job
from rankwatch.state.job_totals import JobTotals
from rankwatch.state.peer_groups import trains
from rankwatch.state.rank_record import Process, RankRecord
from rankwatch.state.trend import SavedTrend
from rankwatch.state.window import Floats


def _totals(content: bytes, columns: tuple[str, ...]) -> Floats:
    """Read saved rows of running totals into this release's columns, by name. A column that is new starts at zero."""
    saved = np.frombuffer(content).reshape(-1, len(columns))
    if columns == RECORD_NAMES:
        return saved.copy()
    totals = np.zeros((len(saved), len(RECORD_NAMES)))
    for index, name in enumerate(RECORD_NAMES):
        if name in columns:
            totals[:, index] = saved[:, columns.index(name)]
    return totals


@dataclass(frozen=True)
class _Rank:
    info: RankInfo
    report: RankReport
    node: str
    agent: str
    totals: bytes  # The record's `latest`, `carried` and `warm_up` rows, as float64.
    lost_seconds: float | None  # The age of its `lost_at`.
    carried_bytes: tuple[int, ...] = ()

    @classmethod
    def of(cls, record: RankRecord, now: float) -> "_Rank":
        totals = record.latest.tobytes() + record.carried.tobytes() + record.warm_up.tobytes()
        lost_seconds = None if record.lost_at is None else now - record.lost_at
        return cls(record.info, record.report, record.node, record.agent, totals, lost_seconds, record.carried_bytes)

    def rank_record(self, now: float, columns: tuple[str, ...]) -> RankRecord:
        latest, carried, warm_up = _totals(self.totals, columns)
        return RankRecord(
            info=self.info,
            report=self.report,
            node=self.node,
            agent=self.agent,
            seen_at=-np.inf,
            started_at=now - self.report.process_age_seconds,
            is_described=False,
            lost_at=None if self.lost_seconds is None else now - self.lost_seconds,
            latest=latest,
            carried=carried,
            carried_bytes=self.carried_bytes,
            warm_up=warm_up,
        )


@dataclass(frozen=True, kw_only=True)
class Resume:
    world_size: int
    tally: JobTotals
    ranks: list[_Rank]
    absent: list[_Rank]
    ignored: set[Process]
    step: int  # The last step counted in `tally` and saved in the step log. Agents send the later ones again.
    step_totals: bytes  # Each rank's running totals at that step, as float64.
    samples: list[float]
    tokens: list[float]
    earlier: tuple[int, float, float]  # The steps, samples and tokens of earlier attempts.
    kinds_found: set[Kind]
    greeted: bool
    columns: tuple[str, ...]  # The column names of `step_totals` and of each rank's totals.
    trend: SavedTrend | None = None

    @classmethod
    def of(cls, job: Job, *, greeted: bool, trend: SavedTrend | None = None) -> "Resume":
        attempt = job.attempt
        return cls(
            world_size=attempt.world_size,
            tally=job.totals,
            ranks=[_Rank.of(record, job.now) for record in attempt.ranks.values()],
            absent=[_Rank.of(record, job.now) for record in job.absent.values()],
            ignored=attempt.ignored,
            step=attempt.aligner.step,
            step_totals=attempt.aligner.totals.tobytes(),
            samples=attempt.samples,
            tokens=attempt.tokens,
            earlier=(attempt.earlier_steps, attempt.earlier_samples, attempt.earlier_tokens),
            kinds_found=attempt.check_results.kinds_found,
            greeted=greeted,
            columns=RECORD_NAMES,
            trend=trend,
        )

    def restore(self, job: Job, now: float) -> None:
        """Put the saved attempt, ranks and totals into the job."""
        ranks = {rank.info.rank: rank.rank_record(now, self.columns) for rank in self.ranks}
        attempt = Attempt(self.world_size, min((record.started_at for record in ranks.values()), default=now))
        attempt.ranks, attempt.ignored, attempt.check_results.kinds_found = ranks, self.ignored, self.kinds_found
        attempt.trains = any(trains(record.info) for record in ranks.values())
        attempt.samples, attempt.tokens = self.samples, self.tokens
        attempt.earlier_steps, attempt.earlier_samples, attempt.earlier_tokens = self.earlier
        attempt.aligner.resume_after(self.step, _totals(self.step_totals, self.columns))
        job.resume(attempt, {rank.info.rank: rank.rank_record(now, self.columns) for rank in self.absent}, self.tally)
