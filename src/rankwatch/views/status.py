"""Builds the status object."""

import sys
from dataclasses import replace

from rankwatch.schema.phases import STEP_PHASES
from rankwatch.schema.slot import Column
from rankwatch.schema.status import LearningRate, RankStatus, Status
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord
from rankwatch.state.window import column
from rankwatch.views.pause import with_open_pause
from rankwatch.views.throughput import throughput_of, with_totals

_PHASE_COLUMNS = tuple((phase.value, column(phase)) for phase in STEP_PHASES)


def status_of(job: Job, *, run: str, started_at: float, now: float, recent: bool) -> Status:
    """Build the status. Means and rates cover the last 10 to 40 seconds if `recent`, and otherwise the whole run."""
    recent = recent and not job.peer_groups.is_profiled(job.aligner.step + 1, sys.maxsize)
    throughput = throughput_of(job)
    roles = {rank: role for role, members in job.peer_groups.peers.items() for rank in members}
    ranks = {
        record.rank: _rank(record, (record.recent() if recent else record.whole_run()).tolist(), roles[record.rank])
        for record in job.rank_records
    }
    status = Status(
        run=run,
        state=job.phase,
        started_at=started_at,
        updated_at=now,
        world_size=job.world_size,
        steps=max((rank.steps for rank in ranks.values()), default=0),
        samples_per_second=job.peer_groups.count_once(lambda record: ranks[record.rank].samples_per_second),
        tokens_per_second=job.peer_groups.count_once(lambda record: ranks[record.rank].tokens_per_second),
        throughput=throughput,
        rank_seconds=dict(job.totals.rank_seconds),
        ranks=tuple(ranks.values()),
    )
    # Compute these before `with_totals`, whose rates leave out more steps than the ranks' rates do.
    ratios = {rate: counted_ratio(status, rate) for rate in ("samples_per_second", "tokens_per_second")}
    status = replace(status, counted_ratios=ratios)
    return with_open_pause(status if recent else with_totals(status), job, recent=recent)


def counted_ratio(status: Status, rate: str = "samples_per_second") -> float:
    """The job's rate over the sum of its ranks' rates. It is under 1 where ranks share their batches."""
    if rate in status.counted_ratios:
        return status.counted_ratios[rate]
    total = sum(getattr(rank, rate) or 0 for rank in status.ranks)
    return float((getattr(status, rate) or total) / total) if total else 1.0


def learning_rates(record: RankRecord) -> tuple[LearningRate, ...]:
    return tuple(LearningRate(*label, rate) for label, rate in record.labelled_rates())


def _rank(record: RankRecord, span: list[float], role: str) -> RankStatus:
    def per(amount: int, unit: int) -> float | None:
        return span[amount] / span[unit] if span[unit] else None

    report, totals = record.report, record.totals
    return RankStatus(
        rank=record.rank,
        node=record.node,
        pid=report.pid,
        state=report.state,
        phase=report.phase,
        device=record.info.device,
        gpu=report.gpu,
        steps=record.steps,
        samples=int(totals[Column.SAMPLES]) or None,
        tokens=int(totals[Column.TOKENS]) or None,
        step_seconds=per(Column.SECONDS, Column.STEP),
        phase_seconds={phase: per(index, Column.TIMED_STEPS) for phase, index in _PHASE_COLUMNS},
        samples_per_second=per(Column.SAMPLES, Column.SECONDS) or None,
        tokens_per_second=per(Column.TOKENS, Column.SECONDS) or None,
        learning_rates=learning_rates(record),
        memory_bytes=report.trainer.memory_bytes if report.trainer else None,
        role=role,
    )
