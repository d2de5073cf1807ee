"""Joins the findings from several kinds of file into one verdict.

A log, the dumps and a RAS report all describe the same fault, so they give one finding. It is that of the most reliable
source, with a row for what each other source says. A GPU's fault stays a finding of its own, as it does in a live job.
"""

import re
import signal
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rankwatch.base.text import name_ranks
from rankwatch.detectors.liveness.endings import explain_ending
from rankwatch.schema.ending import Ending, Failure
from rankwatch.schema.finding import Finding, Kind, State

CONSOLE, KERNEL, DUMPS = "the console log", "the kernel log", "the Flight Recorder"
_STOPS_THE_JOB = (Kind.NODE_LOST, Kind.RANK_LOST, Kind.HANG, Kind.STALL)
_WORKER_PID = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d{1,9})")
_FROM_THE_GPU = re.compile(r"CUDA|NCCL|nccl|CUBLAS|CUDNN")


def one_verdict(by_source: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """The joined findings. `by_source` has each kind of file's findings, under a few words that name it."""
    reasons: dict[str, Finding] = {}  # Each source's first open finding on why the job stopped.
    rest: list[Finding] = []
    for source, findings in by_source.items():
        for finding in findings:
            is_reason = finding.kind in _STOPS_THE_JOB and finding.state is State.OPEN
            if not (is_reason and reasons.setdefault(source, finding) is finding):
                rest.append(finding)
    if not reasons:
        return numbered(rest)
    best = max(reasons, key=lambda source: _reliability(source, reasons[source]))
    lead = reasons.pop(best)
    for source, other in reasons.items():
        lead = _with_oom_kill(lead, other) if source == KERNEL else _with_other_source(lead, source, other)
    if reasons:
        lead = replace(lead, evidence=lead.evidence | {"sources": [best, *reasons]})
    if lead.ranks and best != DUMPS:  # That some dumps are missing no longer matters.
        rest = [each for each in rest if not (each.kind is Kind.NOT_MEASURING and "missing_ranks" in each.evidence)]
    faults = [each for each in rest if _may_be_the_cause(each)]
    if faults and _may_be_hardware(lead):
        lead, faults = _with_gpu_faults(lead, faults)
    return numbered([*faults, lead, *(each for each in rest if not _may_be_the_cause(each))])


def numbered(findings: Sequence[Finding]) -> list[Finding]:
    """Gives each finding an id such as `hang-1`, as the hub would."""
    counts: Counter[str] = Counter()
    result = []
    for finding in findings:
        counts[finding.kind.value] += 1
        result.append(replace(finding, id=f"{finding.kind.value}-{counts[finding.kind.value]}"))
    return result


def _reliability(source: str, finding: Finding) -> tuple[bool, ...]:
    """A sort key for the source to go by.

    A rank's known death comes first, since it explains a hang. For a hang, the dumps come before the log: they show
    every process group and the GPU's progress, while a log shows only which rank reported no timeout.
    """
    has_reason = any(finding.evidence.get(key) for key in ("error", "signal", "status")) or finding.cause == "oom"
    died = source == CONSOLE and (has_reason or finding.kind is Kind.NODE_LOST)
    is_seen = not set(finding.ranks) & set(finding.evidence.get("missing_ranks", ()))
    return died, bool(finding.ranks), source == DUMPS and is_seen, source == CONSOLE, source == DUMPS


def _with_other_source(lead: Finding, source: str, other: Finding) -> Finding:
    """Adds what another source says: whether it agrees, and what it knows that the lead finding doesn't."""
    if not other.ranks:
        return _with_row(lead, "also", f"{source}: {other.summary}")
    if not lead.ranks:
        rows = [("culprit", f"{name_ranks(other.ranks)}, as {source} shows")]
        rows += [row for row in lead.details if row[0] not in ("culprit", "missing")]
        return replace(lead, ranks=other.ranks, places=other.places, details=tuple(rows))
    if not set(other.ranks) & set(lead.ranks) and not _pids(lead) & _pids(other):
        return _with_row(lead, "but", f"{source} alone would point to {name_ranks(other.ranks)}")
    if set(other.ranks) == set(lead.ranks):
        lines = [row for row in other.details if row[0] == "line" and lead.where is None]
        lead = replace(
            lead,
            where=lead.where or other.where,
            step=other.step if lead.step is None else lead.step,
            nodes=lead.nodes or other.nodes,
            places=lead.places if lead.nodes or not other.nodes else other.places,
            details=(*lead.details, *lines),
            evidence={"processes": other.evidence.get("processes", [])} | lead.evidence,
        )
    return _with_row(lead, "agrees", f"{source}: {other.summary}")


def _with_oom_kill(lead: Finding, kill: Finding) -> Finding:
    """Adds the kernel's out-of-memory kill to the lead finding, as its cause or only as a row.

    A kernel log goes back a long way. So the kill is the cause only if its pid is the culprit's or, where no pid is
    known, if it may be on the culprit's node.
    """
    error = lead.evidence.get("error")
    worker = _WORKER_PID.search(error or "")
    pids = {int(worker[1])} if worker else _pids(lead)
    was_killed = bool(worker) or (not error and lead.evidence.get("signal") in (None, signal.SIGKILL))
    is_match = bool(pids & _pids(kill)) if pids else lead.kind is Kind.RANK_LOST and _share_a_node(lead, kill)
    if not (was_killed and is_match and not (lead.evidence.get("status") and not worker)):
        hint = ". In a container, pids differ from the kernel's" if was_killed and pids else ""
        return _with_row(lead, "also", f"{KERNEL}, maybe of another job: {kill.summary}{hint}")
    cause, what, advice = explain_ending(Ending(oom_killed=True, failure=Failure(error=error) if error else None))
    subject = name_ranks(lead.ranks) if lead.ranks else "a rank"
    summary = f"{subject} {what.replace('was ', 'were ') if len(lead.ranks) > 1 else what}"
    summary += "" if lead.step is None else f" after step {lead.step}"
    lead = replace(lead, kind=Kind.RANK_LOST, cause=cause, summary=summary, advice=advice)
    return _with_row(lead, "agrees", f"{KERNEL}: {kill.summary}")


def _may_be_the_cause(finding: Finding) -> bool:
    return finding.kind is Kind.GPU_FAULT and not finding.evidence.get("at_another_time")


def _may_be_hardware(finding: Finding) -> bool:
    error = finding.evidence.get("error")
    if error:
        return bool(_FROM_THE_GPU.search(error)) and "out of memory" not in error
    return finding.cause not in ("oom", "exit", "collective_mismatch")


def _with_gpu_faults(lead: Finding, faults: list[Finding]) -> tuple[Finding, list[Finding]]:
    near = next((fault for fault in faults if _share_a_node(lead, fault)), None)
    if near is None:
        return lead, faults
    is_certain = bool(lead.nodes and near.nodes)
    lead = _with_row(lead, "gpu", near.summary)
    node = "" if is_certain or not lead.ranks else " on the culprit's node"
    lead = replace(lead, advice=f"If that GPU failed{node} during this job, it is the cause: exclude its node.")
    blamed = replace(near, ranks=lead.ranks, places=lead.places) if is_certain else near
    return lead, [blamed if fault is near else fault for fault in faults]


def _share_a_node(one: Finding, other: Finding) -> bool:
    """Whether two findings name the same node, or either names none.

    Domains are ignored, since torchrun gives the full name and syslog the short one.
    """
    names = [{node.partition(".")[0] for node in finding.nodes} for finding in (one, other)]
    return not all(names) or bool(names[0] & names[1])


def _pids(finding: Finding) -> set[int]:
    return {process["pid"] for process in finding.evidence.get("processes", ()) if process.get("pid")}


def _with_row(finding: Finding, label: str, text: str) -> Finding:
    return replace(finding, details=(*finding.details, (label, text)))
