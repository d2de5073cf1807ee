"""Builds what the page and `top` show, alike from a live job and from a run folder."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median_low

from rankwatch.schema.finding import Finding, Severity, State
from rankwatch.schema.overview import Gauges, Overview, RankRow, Verdict
from rankwatch.schema.phases import OWN_PHASES, STEP_PHASES
from rankwatch.schema.rank import RankState
from rankwatch.schema.status import JobPhase, RankStatus, Status
from rankwatch.schema.text import name_ranks, plural
from rankwatch.views.status import counted_ratio
from rankwatch.views.trend import Trend

PAUSE_SECONDS, PAUSE_STEPS = 5.0, 3  # With no step for longer than both, the last rates no longer hold.
LEVEL_RATIO = 0.02  # Ranks that are less far behind stay in order, or noise would shuffle them every second.
_GRAVITY = {Severity.CRITICAL: 0, Severity.WARNING: 1, Severity.INFO: 2, None: 2}
_STEP_PHASES, _OWN_PHASES = [phase.value for phase in STEP_PHASES], [phase.value for phase in OWN_PHASES]


def overview_of(
    status: Status, findings: Sequence[Finding], trend: Trend, gauges: Gauges, *, ended: bool, quiet_seconds: float = 0
) -> Overview:
    """`ended`: nothing more will be heard of this job."""
    findings = sorted(findings, key=lambda f: (f.state is State.RESOLVED, _GRAVITY[f.severity], -f.opened_at))
    times = [rank.step_seconds for rank in status.ranks if rank.step_seconds]
    step_seconds = fmean(times) if times else None
    paused = status.state is JobPhase.RUNNING and quiet_seconds > max(PAUSE_SECONDS, PAUSE_STEPS * (step_seconds or 0))
    rows = _rows(status, findings, gauges)
    blamed = {row.rank for row in rows if row.blamed}
    gpus = sorted(gauges.gpus, key=lambda gpu: gpu.rank not in blamed)
    return Overview(
        verdict=_verdict(status, findings, ended=ended, paused=paused),
        status=replace(status, ranks=()),
        ended=ended,
        step_seconds=step_seconds,
        paused_seconds=quiet_seconds if paused else None,
        findings=tuple(findings),
        ranks=rows,
        pace=trend.pace(counted_ratio(status)),
        heat=trend.heat(peers_of(status).values()),
        gauges=replace(gauges, rank_bytes={}, gpus=tuple(gpus)),
    )


def peers_of(status: Status) -> dict[str, list[int]]:
    peers: dict[str, list[int]] = {}
    for rank in status.ranks:
        peers.setdefault(rank.role, []).append(rank.rank)
    return peers


def _verdict(status: Status, findings: Sequence[Finding], *, ended: bool, paused: bool) -> Verdict:
    serious = [finding for finding in findings if finding.severity is not Severity.INFO]
    if faults := [finding for finding in serious if finding.state is State.OPEN]:
        worst = faults[0]
        text = worst.kind.value.upper() + (f" on {name_ranks(worst.ranks)}" if worst.ranks else "")
        more = f", and {plural(len(faults) - 1, 'more finding')}" if faults[1:] else ""
        return Verdict(text + more, worst.severity.value)
    if status.state is JobPhase.FAILED:
        return Verdict("Cut short", Severity.CRITICAL.value)
    past = f", after {plural(len(serious), 'resolved finding')}" if serious else ""
    if status.state is JobPhase.FINISHED:
        return Verdict("Finished" + (past or " with nothing wrong"), "good")
    if ended:
        return Verdict(f"Last seen {status.state.value}{past}", "plain")
    if status.state is JobPhase.STARTING:
        return Verdict("Starting", "plain")
    return Verdict("No step lately", "plain") if paused else Verdict(f"Healthy{past}", "good")


def _rows(status: Status, findings: Sequence[Finding], gauges: Gauges) -> tuple[RankRow, ...]:
    blamed = {
        rank: finding.severity
        for finding in reversed(findings)
        if finding.state is State.OPEN and finding.severity is not Severity.INFO
        for rank in finding.ranks
    }
    timed = [rank for rank in status.ranks if rank.phase_seconds.get("wait") is not None]
    own = {rank.rank: sum(rank.phase_seconds.get(phase) or 0 for phase in _OWN_PHASES) for rank in timed}
    usual = {
        role: median_low([own[rank] for rank in ranks if rank in own] or [0])
        for role, ranks in peers_of(status).items()
    }
    rows = [
        _row(rank, own[rank.rank] - usual[rank.role] if rank.rank in own else None, blamed.get(rank.rank), gauges)
        for rank in status.ranks
    ]
    ailing = (RankState.FAILED, RankState.STOPPED)
    behind = {row.rank: row.behind_ratio for row in rows if row.behind_ratio and row.behind_ratio >= LEVEL_RATIO}
    rows.sort(key=lambda row: (_GRAVITY[row.blamed], row.state not in ailing, -behind.get(row.rank, 0), row.rank))
    return tuple(rows)


def _row(rank: RankStatus, excess_seconds: float | None, blamed: Severity | None, gauges: Gauges) -> RankRow:
    """Figures are rounded, which makes a large job's reply a fraction of the size once it is compressed."""
    step, phases, behind = rank.step_seconds, None, None
    if step and excess_seconds is not None:
        phases = tuple(round(rank.phase_seconds.get(phase) or 0.0, 5) for phase in _STEP_PHASES)
        behind = round(max(excess_seconds, 0) / step, 3)
    return RankRow(
        rank=rank.rank,
        node=rank.node,
        pid=rank.pid,
        state=rank.state,
        phase=rank.phase,
        device=rank.device if rank.gpu is None else f"GPU {rank.gpu}",
        steps=rank.steps,
        step_seconds=step and round(step, 5),
        phases=phases,
        behind_ratio=behind,
        samples_per_second=rank.samples_per_second and round(rank.samples_per_second, 3),
        memory_bytes=gauges.rank_bytes.get(rank.rank, rank.memory_bytes),
        blamed=blamed,
    )
