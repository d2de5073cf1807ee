"""What a restarted hub needs to go on where the last one stopped. It is no part of the run folder's format."""

from dataclasses import dataclass

import numpy as np

from rankwatch.detectors.job import Job
from rankwatch.detectors.tally import Tally
from rankwatch.detectors.track import Track
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.report import RankReport


@dataclass(frozen=True)
class _Rank:
    info: RankInfo
    report: RankReport
    node: str
    agent: str
    totals: list[list[float]]  # Latest, carried and warm-up.


@dataclass(frozen=True)
class Resume:
    world_size: int
    step: int
    tally: Tally
    ranks: list[_Rank]
    greeted: bool
    absent: tuple[int, ...] = ()
    replaced: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, job: Job, *, greeted: bool) -> "Resume":
        ranks = [
            _Rank(t.info, t.report, t.node, t.agent, [t.latest.tolist(), t.carried.tolist(), t.warm_up.tolist()])
            for t in (job.ranks | job.absent).values()
        ]
        return cls(job.world_size, job.history.step, job.tally, ranks, greeted, tuple(job.absent), tuple(job.replaced))

    def restore(self, job: Job) -> None:
        job.tally = self.tally
        job.unheard = {rank.agent for rank in self.ranks if rank.report.alive}
        for rank in self.ranks:
            latest, carried, warm_up = map(np.array, rank.totals)
            job.ranks[rank.info.rank] = Track(
                info=rank.info,
                report=rank.report,
                node=rank.node,
                agent=rank.agent,
                seen_at=-np.inf,
                latest=latest,
                carried=carried,
                warm_up=warm_up,
            )
        job.absent, job.replaced = {rank: job.ranks.pop(rank) for rank in self.absent}, set(self.replaced)
        job.begin_attempt(self.world_size)
        if self.step:
            job.history.resume_after(self.step)
