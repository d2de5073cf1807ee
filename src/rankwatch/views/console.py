"""Formats the lines that are printed on the job's own console."""

import shlex
import time
from collections.abc import Sequence

from rankwatch.base.text import PREFIX, amount, block, duration, line, name_ranks, plural
from rankwatch.detectors.store import Change
from rankwatch.schema.advice import AdviceReport
from rankwatch.schema.finding import Finding, Kind, Severity, State
from rankwatch.schema.status import JobPhase, Outcome, Status, Use
from rankwatch.state.job import Job
from rankwatch.views import throughput
from rankwatch.views.advice import brief_rows
from rankwatch.views.phase_styles import phases_of

LISTED_DEVICES = 16  # With more ranks than this, the first line doesn't name each GPU.
RECALLED_FINDINGS = 10  # The summary repeats at most this many, so that it stays about a screen long.


def banner(job: Job, run: str, url: str | None) -> str:
    size = plural(job.world_size, "rank")
    if len(nodes := {record.agent for record in job.rank_records}) > 1:
        size += f" on {len(nodes)} nodes"
    devices: dict[str, list[int]] = {}
    for record in job.rank_records:
        device = f"GPU {record.report.gpu}" if record.report.gpu is not None else record.info.device
        if device and device != "cpu" and job.world_size > LISTED_DEVICES:
            device = "GPUs"
        elif device and device != "cpu" and len(nodes) > 1:
            device = f"{record.node} {device}"
        devices.setdefault(device or "a device not known yet", []).append(record.rank)
    text = f"watching {run} ({size})" + (f" at {url}" if url else "")
    text += ": " + "; ".join(f"{name_ranks(ranks)} on {device}" for device, ranks in devices.items()) + "."
    if problems := sorted({node.report.no_gpus for node in job.nodes.values() if node.report.no_gpus}):
        text += f" No GPU readings, as {problems[0]}."
    return line(text)


def finding_block(finding: Finding, folder: str | None) -> str:
    heading = f"{finding.kind.value.upper()}: {finding.summary}"
    if finding.state is State.RESOLVED:
        at = f", at {finding.where}" if finding.where else ""
        return line(f"{heading}{at} (resolved after {_open_for(finding)})")
    if finding.severity is Severity.INFO:
        return line(heading)
    rows = [*finding.details, ("advice", finding.advice)]
    if folder is not None:
        rows.append(("evidence", f"{folder}/{finding.id}.json"))
    return block(heading, rows)


def news(change: Change, folder: str | None) -> str | None:
    """Return the text for a finding that opened, resolved, or changed its culprit, place, cause or severity.

    Any other change returns None.
    """
    before, after = change.before, change.after
    if after.state is State.RESOLVED:
        if after.evidence.get("superseded") or (before and after.kind is Kind.WORK_CHANGED):  # It has no end to report.
            return None
        if before is None:
            return finding_block(after, folder)
        who = f" on {name_ranks(after.ranks)}" if after.ranks else ""
        return line(f"RESOLVED: the {after.kind.value}{who} ended after {_open_for(after)}")
    if before is None or (after.severity is not Severity.INFO and _reprint_key(before) != _reprint_key(after)):
        return finding_block(after, folder)
    return None


def ending_text(status: Status) -> str:
    """How the job ended, as words to follow its name: "was stopped by SIGTERM".

    The time that goes with it is `status.ending.at`, or `status.updated_at` where no ending was recorded.
    """
    ending = status.ending
    if ending is None:
        by_state = {JobPhase.FINISHED: "finished", JobPhase.FAILED: "was cut short"}
        return by_state.get(status.state, "was last seen running")
    how = "killed" if ending.signal == "SIGKILL" else "stopped"
    if ending.outcome is Outcome.CANCELLED:
        return f"was {how} by {ending.signal}" if ending.signal else "was stopped"
    if ending.outcome is Outcome.HUNG:
        return f"hung and was then {how} by {ending.signal}" if ending.signal else "hung and then ended"
    if ending.outcome is Outcome.FAILED:
        return f"failed with {ending.signal}" if ending.signal else "failed"
    return "finished"


def headline(status: Status) -> str:
    text = f"{status.run} {ending_text(status)}"
    if status.ending is None and status.state in (JobPhase.STARTING, JobPhase.RUNNING):
        text += time.strftime(" at %Y-%m-%d %H:%M:%S UTC,", time.gmtime(status.updated_at))
    text += f" after {plural(status.steps, 'step')} on {plural(status.world_size, 'rank')}"
    figures = [f"{duration(seconds)} a step"] if (seconds := status.mean_step_seconds) else []
    for rate, unit in ((status.samples_per_second, "samples"), (status.tokens_per_second, "tokens")):
        if rate:
            figures.append(f"{amount(rate)} {unit}/s")
    return f"{text}: {', '.join(figures)}" if figures else text


def shares(status: Status) -> list[tuple[str, str]]:
    """Labelled lines on throughput, on the phases of a step, and on what the ranks' time was lost to."""
    names = [phase.value for phase in phases_of(status.ranks)]
    step = {name: sum(rank.phase_seconds.get(name) or 0 for rank in status.ranks) for name in names}
    rows = throughput.describe(status.throughput)
    if any(step.values()):
        rows.append(("step", _percentages(step, sum(step.values()))))
    if total := sum(status.rank_seconds.values()):
        lost = {use: seconds for use, seconds in status.rank_seconds.items() if use != Use.USEFUL}
        text = f"{1 - sum(lost.values()) / total:.0%} useful work"
        rows.append(("in all", f"{text}; lost to {parts}" if (parts := _percentages(lost, total)) else text))
    return rows


def _percentages(parts: dict[str, float], total: float) -> str:
    return ", ".join(f"{name} {part / total:.0%}" for name, part in parts.items() if part > 0.005 * total)


def summary(status: Status, findings: Sequence[Finding], folder: str | None, advice: AdviceReport | None = None) -> str:
    """The summary that is printed when the job ends. The most severe finding comes last, where it is seen first."""
    command = None if folder is None else f"rankwatch advise {shlex.quote(folder)}"
    rows = [*shares(status), *brief_rows(advice, command)]
    if folder is not None:
        rows.append(("report", f"rankwatch report {shlex.quote(folder)}"))
    lines = [block(headline(status), rows)]
    recalled = [finding for finding in findings if finding.severity is not Severity.INFO]
    recalled.sort(key=lambda finding: (finding.state is State.OPEN, finding.severity is Severity.CRITICAL))
    if len(recalled) > RECALLED_FINDINGS:
        lines.append(f"{PREFIX}{plural(len(recalled) - RECALLED_FINDINGS, 'more finding')} in the report")
    return "\n".join(lines + [finding_block(finding, folder) for finding in recalled[-RECALLED_FINDINGS:]])


def _reprint_key(finding: Finding) -> tuple[object, ...]:
    return finding.severity, finding.ranks, finding.where, finding.cause


def _open_for(finding: Finding) -> str:
    return duration((finding.resolved_at or finding.opened_at) - finding.opened_at)
