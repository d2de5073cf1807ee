"""Validates an agent's report, and keeps the part of it that is about the node."""

import math
from dataclasses import dataclass

from msgspec import structs

from rankwatch.base.errors import InputError
from rankwatch.schema.rank import MAX_RANKS, RankState
from rankwatch.schema.report import NodeReport, RankReport
from rankwatch.schema.slot import Column
from rankwatch.state.rank_record import FRESH_SECONDS


@dataclass(frozen=True)
class Node:
    report: NodeReport  # Without its ranks.
    seen_at: float
    stepped_at: float  # When any of its live ranks last ended a step.
    has_stopped_rank: bool

    @classmethod
    def of(cls, report: NodeReport, ranks: list[RankReport], before: "Node | None", now: float) -> "Node":
        """The node after a report. `ranks` are those of its ranks that are in the current attempt."""
        read = before.report if report.omits_hardware and before else report
        return cls(
            structs.replace(
                report, ranks=(), answers=(), captures=(), gpus=read.gpus, links=read.links, network=read.network
            ),
            now,
            now - min([rank.step_age_seconds for rank in ranks if rank.alive], default=math.inf),
            RankState.STOPPED in [rank.state for rank in ranks],
        )

    def is_fresh(self, now: float) -> bool:
        return now - self.seen_at <= FRESH_SECONDS


def validate(report: RankReport) -> None:
    """Raise `InputError` if the rank is out of range, or one of its step records is malformed."""
    info = report.info
    if info is not None and not (0 <= report.rank == info.rank < info.world_size <= MAX_RANKS):
        raise InputError(f"rank {report.rank} of {info.world_size} is no rank of a job of at most {MAX_RANKS:,}")
    for record in (*report.records, report.newest):
        if record is not None and not (len(record.totals) == Column.SIZE and 0 <= sum(record.totals) < 2**62):
            raise InputError("a step record is malformed: do all nodes have the same release of rankwatch?")
