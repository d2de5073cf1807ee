"""Judges console logs: one finding for each attempt that failed, and notes on what is no fault."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from rankwatch.base.text import plural
from rankwatch.detectors.liveness.endings import explain_ending
from rankwatch.detectors.postmortem import deaths, silence, timeouts
from rankwatch.detectors.postmortem.attempts import attempts_of, split_jobs
from rankwatch.detectors.postmortem.signs import Signs
from rankwatch.detectors.words import first_line
from rankwatch.schema.ending import Ending
from rankwatch.schema.finding import Finding, Kind, Severity, State
from rankwatch.schema.logs import Event, Log
from rankwatch.state.rank_exit import ExitKind

MAX_JOBS = 20  # Of a folder with more jobs' logs than this, the last by name are judged.


def judge_console(logs: Sequence[Log]) -> tuple[list[Finding], list[str]]:
    """The findings and the notes."""
    jobs = split_jobs(logs)
    if len(jobs) == 1:
        return _judge_job(logs)
    findings, notes = [], [f"These are the logs of {len(jobs)} jobs. The last {min(len(jobs), MAX_JOBS)} were judged."]
    for job in jobs[-MAX_JOBS:]:
        found, said = _judge_job(job)
        findings += [replace(each, details=(*each.details, ("job", PurePath(job[0].job).name))) for each in found]
        notes += said
    return findings, notes


def _judge_job(logs: Sequence[Log]) -> tuple[list[Finding], list[str]]:
    alike: dict[object, tuple[Finding, list[int]]] = {}
    notes: list[str] = []
    attempts, finding = attempts_of(logs), None
    for attempt in attempts:
        signs = Signs(attempt)
        finding, sign = _judge_attempt(signs)
        if finding is None:
            notes = [*notes, *_no_fault(signs)] if attempt is attempts[-1] else notes
            continue
        if not finding.ranks and finding.where is None and any(earlier.ranks for earlier, _ in alike.values()):
            notes.append(f"Attempt {attempt.number + 1} failed too, with no culprit in sight: {finding.summary}.")
            continue
        key = finding.kind, finding.ranks, finding.cause, str(finding.where)
        numbers = alike.pop(key)[1] if key in alike else []
        notes += [f"The first sign of the fault is at {sign.file}:{sign.line}."] if sign and not numbers else []
        alike[key] = finding, [*numbers, attempt.number + 1]
    recovered = bool(attempts) and (attempts[-1].was_restarted or finding is None)
    findings = []
    for index, (each, numbers) in enumerate(reversed(alike.values())):
        if len(attempts) > 1 or recovered:
            is_over = recovered or index > 0
            row = ("attempt", ", ".join(map(str, numbers)) + (", after which the job was restarted" * is_over))
            each = replace(each, details=(*each.details, row), state=State.RESOLVED if is_over else State.OPEN)
        findings.append(each)
    return findings, notes


def _judge_attempt(signs: Signs) -> tuple[Finding | None, Event | None]:
    """The attempt's finding, and the line that first shows the fault."""
    if signs.lost_nodes:
        return _node_lost(signs), signs.lost_nodes[0]
    if own := deaths.own_deaths(signs):
        return deaths.rank_lost(signs, own), own[0].event
    if signs.had_oom_kill:
        return _out_of_memory(), next(iter(signs.ran_out_of_memory), None)
    cut_off = signs.errors[ExitKind.CUT_OFF]
    watchdog_reports = [event for event in signs.waits if event.is_frozen or event.enqueued is not None]
    waited = signs.timeouts or ([] if cut_off else watchdog_reports)
    if waited and not signs.follows_stop(waited[0]):
        return timeouts.hang(signs), waited[0]
    was_stopped = bool(signs.stops or signs.errors[ExitKind.STOPPED])
    # Slurm also cancels the rest of a job, with no reason given, because one of its tasks has failed.
    failed_first = bool(signs.exits) and all(stop.by_scheduler and not stop.is_explained for stop in signs.stops[:1])
    if cut_off and (not was_stopped or (signs.stops and failed_first)):
        return silence.vanished(signs), cut_off[0]
    return None, None


def _no_fault(signs: Signs) -> list[str]:
    if signs.stops:
        stop = max(signs.stops, key=lambda each: (each.is_explained, each.by_scheduler))
        after = "" if stop.step is None else f", after step {stop.step}"
        return [
            f"The job was {stop.reason}{after} ({stop.file}:{stop.line}). No rank of that attempt had failed. "
            "If it had stopped making progress, run `rankwatch attach` next time while it hangs."
        ]
    if interrupted := signs.errors[ExitKind.STOPPED]:
        where = interrupted[0].failure.where
        return [f"The job was interrupted{f' in {where}' if where else ''}. No rank of that attempt had failed."]
    if signs.survived:
        last = signs.survived[-1]
        what = "ended a thread" if last.in_thread else "seems to have been caught"
        return [
            f"Nothing shows that a rank died of the {plural(len(signs.survived), 'traceback')} printed. The last, at "
            f"{last.file}:{last.line}, {what}: {first_line(last.failure.error)}"
        ]
    return []


def _node_lost(signs: Signs) -> Finding:
    hosts = tuple(sorted({event.writer.host for event in signs.lost_nodes if event.writer.host}))
    ranks = tuple(sorted(rank for rank, known in signs.attempt.processes.items() if known.host in hosts))
    return Finding(
        kind=Kind.NODE_LOST,
        severity=Severity.CRITICAL,
        ranks=ranks,
        nodes=hosts,
        step=signs.lost_nodes[0].step,
        summary=f"Slurm lost {', '.join(hosts) or 'a node of the job'}",
        advice="Exclude that node, and resume from the last checkpoint. `sinfo -R` says which it was, and why.",
    )


def _out_of_memory() -> Finding:
    cause, what, advice = explain_ending(Ending(oom_killed=True))
    return Finding(
        kind=Kind.RANK_LOST,
        severity=Severity.CRITICAL,
        cause=cause,
        summary=f"a process of the job {what}",
        advice=advice,
        details=(("missing", "The log doesn't say which. That node's `dmesg -T` does: put it beside the log."),),
    )
