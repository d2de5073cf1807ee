"""`straggler`: the same ranks are slower than their peers, or than they were, and keep the others waiting."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rankwatch.base.text import name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.speed import input_bound
from rankwatch.detectors.speed.causes import Explanation, explain, explain_rise
from rankwatch.detectors.speed.creep import find_rise
from rankwatch.detectors.speed.host_time import shared_host_seconds
from rankwatch.detectors.speed.lateness import MIN_SECONDS, SHORT_HISTORY_ROWS, Lateness, find_late, is_still_late
from rankwatch.detectors.speed.loaders import are_equally_slow, look_ahead
from rankwatch.detectors.speed.shift import still_slow
from rankwatch.detectors.speed.source_line import keep_line
from rankwatch.detectors.words import cost, locate, verb
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.phases import Phase
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.state.step_times import WARNING_RATIO, Indices, StepTimes, severity_of
from rankwatch.state.window import Floats

MIN_EXCESS_SHARE = 0.04  # Of the step. Less isn't worth even an `info`.
STEADY_EVENNESS = 0.6  # A less even window spans the onset or the recovery, so the finding keeps its earlier figures.
STILL_WARNING_RATIO = 1.03  # So that a cost near the threshold doesn't flap between two severities.


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    if not job.peer_groups.sees_waiting:
        return []
    step_times = job.step_times
    before = first_of(Kind.STRAGGLER, open_findings)
    if before is not None and "usual_seconds" in before.evidence:
        return still_slow(step_times, before)
    if before is None:
        look_ahead(job)
    named = np.isin(step_times.ranks, before.ranks if before else (), assume_unique=True)
    lateness = find_late(step_times, named)
    if before is not None and lateness is None:
        excess_seconds = sum(before.evidence.get("excess_seconds", {}).values())
        if is_still_late(step_times, named, excess_seconds, before.step or 0):
            return [before]
    found = _against_peers(job, lateness, before) if lateness else _against_past(job)
    found = [keep_line(before, verdict) for verdict in found]
    return found or (UNDECIDED if before and _is_too_early_to_resolve(step_times, before) else [])


def _is_too_early_to_resolve(step_times: StepTimes, finding: Finding) -> bool:
    """Whether there is too little data to resolve a finding.

    After a restart of the hub or the job, the steps that it was based on are gone, and there are few new ones.
    """
    too_few = len(step_times) < step_times.rows_covering(MIN_SECONDS, SHORT_HISTORY_ROWS)
    return too_few and finding.evidence["steps"][1] not in step_times.step


def _against_peers(job: Job, lateness: Lateness, before: Finding | None) -> list[Finding]:
    """The finding for ranks that are slower than their peers, if they cost the job enough time."""
    step_times, late, rows = job.step_times, lateness.late, lateness.rows
    ranks = tuple(step_times.ranks[late].tolist())
    before = before if before and set(before.ranks) & set(ranks) else None
    own = step_times.own[:, -rows:]
    excess = _excess(step_times, own, late)
    seconds = float(step_times.seconds[-rows:].mean())
    shared = shared_host_seconds(step_times, late, rows)
    # A peer whose launch queue is full is held to the straggler's pace, and its host then seems to be just as slow.
    if excess.mean() - sum(shared.values()) < MIN_EXCESS_SHARE * seconds:
        shared = {}
    excess -= sum(shared.values())
    without_excess = own.copy()
    without_excess[late] -= excess
    waited = float(np.delete(step_times.waiting[:, -rows:], late, axis=0).mean())
    is_independent = job.peer_groups.infers and waited < excess.mean() / 2
    if is_independent:  # No rank waits, but the job lasts as long as its slowest rank does.
        seconds = float(step_times.column(Column.SECONDS)[late, -rows:].mean(axis=1).max())
        lost = float(own.mean(axis=1).max() - without_excess.mean(axis=1).max())
        ratio = round(seconds / max(seconds - lost, 0.01 * seconds), 3)
    else:
        lost = min(float(excess.mean()), waited)
        ratio = step_times.ratio(min(float((own.max(axis=0) - without_excess.max(axis=0)).mean()), waited), rows)
    if before is None and lost < MIN_EXCESS_SHARE * seconds:
        return []
    if before is not None and before.ranks == ranks:
        borderline = before.severity is Severity.WARNING and STILL_WARNING_RATIO <= ratio < WARNING_RATIO
        if borderline or lateness.evenness < STEADY_EVENNESS:
            return [before]
    healthy = next(np.setdiff1d(members, late) for members in step_times.roles.values() if late[0] in members)
    peer = int(step_times.ranks[healthy[-1]])
    why = explain(job, ranks, peer, lambda v: float(_excess(step_times, v[:, -rows:], late).mean()), shared)
    if why.phase is Phase.DATA and not is_independent and _peer_is_input_bound(job, int(healthy[-1]), rows):
        return []
    if why.phase is Phase.DATA and not is_independent and before is None and are_equally_slow(job) is not False:
        return []
    # Subtract half of the mean excess, so that steps before the onset score below zero.
    if before:
        step = before.step
    else:
        step = step_times.onset(_excess(step_times, step_times.own, late).mean(axis=0) - excess.mean() / 2)
    evidence = {"steps": [int(step_times.step[-rows]), int(step_times.step[-1])], "others_wait_seconds": waited}
    return [_finding(job, ranks, why, verb(ranks, "its peers", "their peers"), seconds, ratio, step, evidence)]


def _peer_is_input_bound(job: Job, index: int, rows: int) -> bool:
    """Whether this healthy rank also waits for its loader workers.

    If a slower rank held it back, its workers would have batches ready. If they don't, all ranks are input-bound.
    """
    step_times = job.step_times
    workers = job.ranks[int(step_times.ranks[index])].report.workers
    share = step_times.phase(Phase.DATA)[index, -rows:].sum() / step_times.seconds[-rows:].sum()
    return bool(workers and workers.memory_bytes and share > input_bound.SHARE)


def _against_past(job: Job) -> list[Finding]:
    """The finding for ranks that are slower than they were before.

    This covers what comparing peers can't: a pipeline stage with no peer, and a slow majority.
    """
    shift = find_rise(job)
    if shift is None or shift.everyone or (shift.phase is Phase.DATA and are_equally_slow(job) is not False):
        return []
    step_times = shift.step_times
    members = next(members for members in step_times.roles.values() if shift.grown[0] in members)
    peer = next((int(step_times.ranks[index]) for index in np.setdiff1d(members, shift.grown)), None)
    why = explain_rise(job, shift, peer)
    return [_finding(job, shift.ranks, why, "before", shift.seconds, shift.ratio, shift.step, shift.evidence)]


def _finding(
    job: Job,
    ranks: tuple[int, ...],
    why: Explanation,
    than: str,
    seconds: float,
    ratio: float,
    step: int | None,
    evidence: dict[str, Any],
) -> Finding:
    return Finding(
        kind=Kind.STRAGGLER,
        severity=severity_of(ratio),
        ranks=ranks,
        phase=why.phase,
        cause=why.cause,
        step=step,
        slowdown_ratio=ratio,
        summary=f"{name_ranks(ranks)} {verb(ranks, 'spends', 'spend')} {why.amount(f' than {than}')}, "
        f"which costs {1 - 1 / ratio:.0%} of every step",
        advice=why.advice,
        details=(("culprit", locate(job, ranks)), cost(seconds, ratio), *why.details),
        evidence=evidence | why.evidence | {"step_seconds": seconds},
    )


def _excess(step_times: StepTimes, values: Floats, late: Indices) -> Floats:
    """Each late rank's values, less the mean of its healthy peers'."""
    excess = values[late]
    is_late = np.bincount(late, minlength=len(values)).astype(bool)
    for members in step_times.roles.values():
        own = is_late[members]
        if own.any():
            of_role = values[members] if len(members) < len(values) else values  # Avoids a copy if all are peers.
            healthy = of_role.sum(axis=0) - values[members[own]].sum(axis=0)
            excess[np.searchsorted(late, members[own])] -= healthy / (len(members) - own.sum())
    return excess


DETECTOR = Detector(kinds={Kind.STRAGGLER}, detect=detect, every_tick=True)
