"""Builds the data that the page and `top` show, from a live job or from a run folder."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

from rankwatch.base.text import name_ranks, plural
from rankwatch.schema.advice import AdviceReport
from rankwatch.schema.finding import Finding, Kind, Severity, State
from rankwatch.schema.overview import AdviceText, End, Gauges, Overview, RankRow, Verdict
from rankwatch.schema.phases import OWN_PHASES, Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.status import JobPhase, Outcome, RankStatus, Status
from rankwatch.state.trend import Trend
from rankwatch.views.advice import basis, headline
from rankwatch.views.console import ending_text
from rankwatch.views.pause import looks_paused, open_pause_finding, show_waiting, victims_of
from rankwatch.views.phase_styles import phases_of
from rankwatch.views.status import counted_ratio

# Ranks less far behind than this stay in rank order. Otherwise noise would shuffle them every second.
LEVEL_RATIO = 0.02
_SEVERITY_ORDER = {Severity.CRITICAL: 0, Severity.WARNING: 1, Severity.INFO: 2, None: 2}
_TONES = {Outcome.FINISHED: "good", Outcome.CANCELLED: Severity.WARNING.value}
_OWN_PHASES = [phase.value for phase in OWN_PHASES]


def overview_of(
    status: Status,
    findings: Sequence[Finding],
    trend: Trend,
    gauges: Gauges,
    *,
    ended: bool,
    quiet_seconds: float = 0,
    advice: AdviceReport | None = None,
) -> Overview:
    """Build the overview. `ended` means that no more reports will come from this job."""
    findings = sorted(findings, key=lambda f: (f.state is State.RESOLVED, _SEVERITY_ORDER[f.severity], -f.opened_at))
    step_seconds = status.mean_step_seconds
    end = _end(status) if ended or status.ending else None
    quiet = status.state is JobPhase.RUNNING and looks_paused(quiet_seconds, step_seconds or 0)
    paused_seconds = status.paused_seconds or (quiet_seconds if quiet and not end else None)
    # A hang that a restart ended is in no step, and would leave a hole in the charts.
    pauses = {gap: f.ranks for f in findings if f.kind is Kind.HANG and (gap := trend.gap_around(f.opened_at))}
    if paused_seconds:
        cause = open_pause_finding(findings)
        status = show_waiting(status, victims_of(cause))
        pauses[trend.end, end.at if end else status.updated_at] = cause.ranks if cause else ()
    trend = trend.with_pauses(pauses)
    phase_names = tuple(phase.value for phase in phases_of(status.ranks))
    rows = _rows(status, findings, gauges, phase_names, is_over=end is not None)
    blamed = {row.rank for row in rows if row.blamed}
    gpus = sorted(gauges.gpus, key=lambda gpu: gpu.rank not in blamed)
    return Overview(
        verdict=_verdict(status, findings, ended=ended, paused=bool(paused_seconds)),
        end=end,
        status=replace(status, ranks=()),
        ended=ended,
        step_seconds=step_seconds,
        paused_seconds=paused_seconds,
        findings=tuple(findings),
        ranks=rows,
        phase_names=phase_names,
        pace=trend.pace(counted_ratio(status)),
        heat=trend.heat(peers_of(status).values()),
        gauges=replace(gauges, rank_bytes={}, gpus=tuple(gpus)),
        advice=advice,
        advice_text=AdviceText(headline(advice), basis(advice)) if advice else None,
    )


def peers_of(status: Status) -> dict[str, list[int]]:
    """The ranks of each role, such as a pipeline stage. A rank is compared only with those of its own role."""
    peers: dict[str, list[int]] = {}
    for rank in status.ranks:
        peers.setdefault(rank.role, []).append(rank.rank)
    return peers


def _end(status: Status) -> End:
    ending = status.ending
    if ending is not None:
        tone = _TONES.get(ending.outcome, Severity.CRITICAL.value)
        return End(ending_text(status), tone, ending.at, is_known=True)
    tones = {JobPhase.FINISHED: "good", JobPhase.FAILED: Severity.CRITICAL.value}
    return End(ending_text(status), tones.get(status.state, "plain"), status.updated_at, is_known=status.state in tones)


def _verdict(status: Status, findings: Sequence[Finding], *, ended: bool, paused: bool) -> Verdict:
    serious = [finding for finding in findings if finding.severity is not Severity.INFO]
    if faults := [finding for finding in serious if finding.state is State.OPEN]:
        worst = faults[0]
        text = worst.kind.value.upper() + (f" on {name_ranks(worst.ranks)}" if worst.ranks else "")
        more = f", and {plural(len(faults) - 1, 'more finding')}" if faults[1:] else ""
        return Verdict(text + more, worst.severity.value)
    past = f", after {plural(len(serious), 'resolved finding')}" if serious else ""
    if status.ending is not None and status.ending.outcome is Outcome.CANCELLED:
        return Verdict("Stopped" + (past or " with nothing wrong"), "plain")
    if status.state is JobPhase.FAILED or (status.ending and status.ending.outcome is not Outcome.FINISHED):
        return Verdict("Cut short", Severity.CRITICAL.value)
    if status.state is JobPhase.FINISHED:
        return Verdict("Finished" + (past or " with nothing wrong"), "good")
    if ended:
        return Verdict(f"Last seen {status.state.value}{past}", "plain")
    if status.state is JobPhase.STARTING:
        return Verdict("Starting", "plain")
    return Verdict("No step lately", "plain") if paused else Verdict(f"Healthy{past}", "good")


def _rows(
    status: Status, findings: Sequence[Finding], gauges: Gauges, phase_names: Sequence[str], *, is_over: bool
) -> tuple[RankRow, ...]:
    blamed = {
        rank: finding.severity
        for finding in reversed(findings)
        if finding.state is State.OPEN and finding.severity is not Severity.INFO
        for rank in finding.ranks
    }
    timed = [rank for rank in status.ranks if any(seconds is not None for seconds in rank.phase_seconds.values())]
    own = {rank.rank: sum(rank.phase_seconds.get(phase) or 0 for phase in _OWN_PHASES) for rank in timed}
    usual = {
        role: median_low([own[rank] for rank in ranks if rank in own] or [0])
        for role, ranks in peers_of(status).items()
    }
    lost = {rank for f in findings if f.kind is Kind.RANK_LOST and f.state is State.OPEN for rank in f.ranks}
    is_cancelled = status.ending is not None and status.ending.outcome is Outcome.CANCELLED
    rows = [
        _row(
            rank,
            _doing(rank, failed_itself=not is_over or rank.rank in lost, is_cancelled=is_cancelled),
            own[rank.rank] - usual[rank.role] if rank.rank in own else None,
            blamed.get(rank.rank),
            gauges,
            phase_names,
        )
        for rank in status.ranks
    ]
    unhealthy = (RankState.FAILED, RankState.STOPPED)
    behind = {row.rank: row.behind_ratio for row in rows if row.behind_ratio and row.behind_ratio >= LEVEL_RATIO}
    rows.sort(
        key=lambda row: (_SEVERITY_ORDER[row.blamed], row.state not in unhealthy, -behind.get(row.rank, 0), row.rank)
    )
    return tuple(rows)


def _doing(rank: RankStatus, *, failed_itself: bool, is_cancelled: bool) -> str:
    """The word for what a rank is doing: its phase while it runs, and otherwise its state.

    A rank that was killed along with the job didn't fail by itself, so it shows its last phase. One that
    exited with an error did fail, unless the job was cancelled: Ctrl-C ends every rank with an exception.
    """
    was_ended = rank.state is RankState.FAILED and not failed_itself and (is_cancelled or rank.phase is not Phase.EXIT)
    return rank.phase.value if was_ended or rank.state is RankState.RUNNING else rank.state.value


def _row(
    rank: RankStatus,
    doing: str,
    excess_seconds: float | None,
    blamed: Severity | None,
    gauges: Gauges,
    phase_names: Sequence[str],
) -> RankRow:
    """Build a rank's row. Figures are rounded, so that a large job's reply compresses far better."""
    step, phases, behind = rank.step_seconds, None, None
    if step and excess_seconds is not None:
        phases = tuple(round(rank.phase_seconds.get(phase) or 0.0, 5) for phase in phase_names)
        behind = round(max(excess_seconds, 0) / step, 3)
    return RankRow(
        rank=rank.rank,
        node=rank.node,
        pid=rank.pid,
        state=rank.state,
        phase=rank.phase,
        doing=doing,
        device=rank.device if rank.gpu is None else f"GPU {rank.gpu}",
        steps=rank.steps,
        step_seconds=step and round(step, 5),
        phases=phases,
        behind_ratio=behind,
        samples_per_second=rank.samples_per_second and round(rank.samples_per_second, 3),
        memory_bytes=gauges.rank_bytes.get(rank.rank, rank.memory_bytes),
        blamed=blamed,
    )
