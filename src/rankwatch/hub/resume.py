"""What a restarted hub needs to go on where the last one stopped. It is no part of the run folder's format.

It holds no time of a monotonic clock, since the next hub may be on another node.
"""

from dataclasses import dataclass

import numpy as np

from rankwatch.schema.finding import Kind
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.report import RankReport
from rankwatch.state.attempt import Attempt
from rankwatch.state.job import Job
from rankwatch.state.tally import Tally
from rankwatch.state.track import Process, Track


@dataclass(frozen=True)
class _Rank:
    info: RankInfo
    report: RankReport
    node: str
    agent: str
    totals: bytes  # Latest, carried and warm-up, as float64.

    @classmethod
    def of(cls, track: Track) -> "_Rank":
        totals = track.latest.tobytes() + track.carried.tobytes() + track.warm_up.tobytes()
        return cls(track.info, track.report, track.node, track.agent, totals)

    def track(self, now: float) -> Track:
        latest, carried, warm_up = np.frombuffer(self.totals).reshape(3, -1)
        return Track(
            info=self.info,
            report=self.report,
            node=self.node,
            agent=self.agent,
            seen_at=-np.inf,
            started_at=now - self.report.process_age_seconds,
            is_described=False,
            latest=latest,
            carried=carried,
            warm_up=warm_up,
        )


@dataclass(frozen=True, kw_only=True)
class Resume:
    world_size: int
    tally: Tally
    ranks: list[_Rank]
    absent: list[_Rank]
    ignored: set[Process]
    step: int  # The last that is in `tally`. The step log has it too, and agents send the later ones again.
    step_totals: bytes  # Each rank's at that step, as float64.
    samples: list[float]
    tokens: list[float]
    earlier: tuple[int, float, float]  # Steps, samples and tokens.
    kinds_found: set[Kind]
    greeted: bool

    @classmethod
    def of(cls, job: Job, *, greeted: bool) -> "Resume":
        attempt = job.attempt
        return cls(
            world_size=attempt.world_size,
            tally=job.tally,
            ranks=[_Rank.of(track) for track in attempt.ranks.values()],
            absent=[_Rank.of(track) for track in job.absent.values()],
            ignored=attempt.ignored,
            step=attempt.history.step,
            step_totals=attempt.history.totals.tobytes(),
            samples=attempt.samples,
            tokens=attempt.tokens,
            earlier=(attempt.earlier_steps, attempt.earlier_samples, attempt.earlier_tokens),
            kinds_found=attempt.ledger.kinds_found,
            greeted=greeted,
        )

    def restore(self, job: Job, now: float) -> None:
        ranks = {rank.info.rank: rank.track(now) for rank in self.ranks}
        attempt = Attempt(self.world_size, min((track.started_at for track in ranks.values()), default=now))
        attempt.ranks, attempt.ignored, attempt.ledger.kinds_found = ranks, self.ignored, self.kinds_found
        attempt.samples, attempt.tokens = self.samples, self.tokens
        attempt.earlier_steps, attempt.earlier_samples, attempt.earlier_tokens = self.earlier
        totals = np.frombuffer(self.step_totals).reshape(attempt.history.totals.shape)
        attempt.history.resume_after(self.step, totals.copy())
        job.resume(attempt, {rank.info.rank: rank.track(now) for rank in self.absent}, self.tally)
