"""`hang` and `stall`: no rank ends a step. It is a stall for as long as the late ranks visibly work."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rankwatch.detectors.job import Job
from rankwatch.detectors.track import Track
from rankwatch.detectors.waits import Blame, follow
from rankwatch.detectors.words import locate, verb
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import RankState
from rankwatch.schema.text import duration, name_ranks, plural

MIN_PATIENCE_SECONDS = 20.0
STARTUP_PATIENCE_SECONDS = 60.0
USUAL_STEPS = 5  # Patience, in usual steps,
LONGEST_STEPS = 1.5  # and in the longest step that the job has survived.
STOPPED_SECONDS = 3.0  # A profiler or a debugger stops a process for less.
TIMEOUT_SHARE = 0.8  # A stall becomes a hang this far into the collective's timeout, while there is time to look.

_ADVICE = {
    "blocked": "See what the culprit is waiting for at that line. The other ranks are only its victims.",
    "stopped": "Send the culprit SIGCONT, or detach the debugger that holds it.",
    "collective_mismatch": "Make every rank call the same collectives in the same order.",
    "transport": "Every rank has entered the collective, so suspect the network or a GPU. Rerun with NCCL_DEBUG=INFO.",
}


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    tracks = job.tracks
    # A silent agent is no news, good or bad.
    if not job.nodes or not all(track.is_fresh(job.now) for track in tracks):
        return [finding for finding in open_findings if finding.kind in (Kind.HANG, Kind.STALL)]
    live = [track for track in tracks if track.report.alive and track.report.state is not RankState.FINISHED]
    if any(track.report.state is RankState.FAILED for track in tracks):
        return [finding for finding in open_findings if finding.kind is Kind.HANG]  # Being killed is no recovery.
    if not live:
        return []
    age = min(track.step_age(job.now) for track in live)
    stopped = [track for track in live if track.report.state is RankState.STOPPED]
    limit = patience(job)
    if age < (STOPPED_SECONDS if stopped else limit):
        return []
    blame = follow(tracks)
    waiting = [track for track in blame.waiting if track not in stopped]
    if stopped and len(stopped) < len(live):
        return [_hang(job, Blame(stopped, waiting, sequence=blame.sequence), "stopped", age)]
    done = len(live) < len(tracks) or any(t.info.interactive or t.report.phase is Phase.EXIT for t in live)
    if age < limit or (done and not waiting):  # After training, a rank may take as long as it likes.
        return []
    suspects = [track for track in blame.late or live if waiting or track in live]
    idle = [track for track in suspects if job.now - track.worked_at >= limit]
    if blame.late and waiting and not blame.mismatch:
        culprits = idle or (suspects if _near_timeout(waiting) else [])
    else:
        culprits = suspects if len(idle) == len(suspects) else []
    if not culprits:
        return [_stall(job, suspects, waiting, age)]
    if not blame.late:
        return [_hang(job, blame, "transport", age)]
    cause = "collective_mismatch" if blame.mismatch else "stopped" if stopped else "blocked"
    return [_hang(job, Blame(culprits, waiting, sequence=blame.sequence), cause, age)]


def patience(job: Job) -> float:
    if job.settings.hang_after is not None:
        return job.settings.hang_after
    if not any(track.report.steps for track in job.tracks):
        return STARTUP_PATIENCE_SECONDS
    usual = _usual_seconds(job)
    if usual is None:  # The second step may compile as well.
        return max(STARTUP_PATIENCE_SECONDS, LONGEST_STEPS * job.tally.step_seconds)
    return max(MIN_PATIENCE_SECONDS, USUAL_STEPS * usual, LONGEST_STEPS * job.tally.longest_step_seconds)


def _usual_seconds(job: Job) -> float | None:
    return float(np.median(job.pace.seconds)) if len(job.pace) else None


def _near_timeout(waiting: list[Track]) -> bool:
    timeouts = [group.timeout_seconds for track in waiting for group in track.info.groups if group.timeout_seconds]
    waited = max(track.report.mark_age_seconds for track in waiting)
    return bool(timeouts) and waited >= TIMEOUT_SHARE * min(timeouts)


def _no_step(job: Job, age: float) -> tuple[str, int]:
    step = min(track.report.steps for track in job.tracks)
    usual = _usual_seconds(job)
    usually = f" (usually {duration(usual)})" if usual else ""
    return f"no step for {duration(age)}{usually}, " + (f"after step {step}" if step else "since the start"), step


def _doing(track: Track) -> str:
    report = track.report
    if not report.alive or report.state is RankState.FINISHED:
        return "finished, and left the others behind"
    place = str(report.where) if report.where else report.phase.value
    if report.state is RankState.STOPPED:
        return f"stopped by a signal in {place}"
    return f"alone in {report.waiting_in}, at {place}" if report.waiting_in else f"blocked in {place}"


def _hang(job: Job, blame: Blame, cause: str, age: float) -> Finding:
    ranks = tuple(track.rank for track in blame.late)
    by_place: dict[str, list[int]] = {}
    for track in blame.late:
        by_place.setdefault(_doing(track), []).append(track.rank)
    details = [
        ("culprit", f"{locate(job, tuple(members))} {verb(tuple(members), 'is', 'are')} {doing}")
        for doing, members in list(by_place.items())[:4]
    ]
    if blame.waiting:
        operations = Counter(track.report.waiting_in for track in blame.waiting if track.report.waiting_in)
        operation = max(operations, key=operations.__getitem__, default="a collective")
        text = f"{plural(len(blame.waiting), 'rank')} in {operation}"
        if blame.sequence is not None:
            text += f" #{blame.sequence}, which {name_ranks(ranks)} never entered"
        details.append(("waiting", text))
    summary, step = _no_step(job, age)
    first = blame.late[0].report if blame.late else None
    return Finding(
        kind=Kind.HANG,
        severity=Severity.CRITICAL,
        ranks=ranks,
        phase=first.phase if first else None,
        cause=cause,
        step=step,
        where=first.where if first else None,
        summary=summary,
        advice=_ADVICE[cause],
        details=tuple(details),
        evidence={"seconds": age, "waiting_ranks": [track.rank for track in blame.waiting]},
    )


def _stall(job: Job, late: list[Track], waiting: list[Track], age: float) -> Finding:
    worker = max(late, key=lambda track: track.worked_at).report
    ranks = tuple(track.rank for track in late) if waiting and len(late) < job.world_size else ()
    who = f"{name_ranks(ranks)} {verb(ranks, 'is', 'are')}" if ranks else "the job is"
    summary, step = _no_step(job, age)
    return Finding(
        kind=Kind.STALL,
        severity=Severity.INFO,
        ranks=ranks,
        phase=worker.phase,
        step=step,
        where=worker.where,
        summary=f"{summary}, but {who} at work in {worker.where or worker.phase.value}"
        + (f" ({worker.working})" if worker.working else ""),
        advice="Nothing, if that work is meant to take this long.",
        evidence={"seconds": age, "waiting_ranks": [track.rank for track in waiting]},
    )
