"""`slow_link`: one node's network holds the others back. There is one finding for each node."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high, median_low
from typing import Any

import numpy as np

from rankwatch.base.text import bandwidth, plural
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.speed.creep import find_rise
from rankwatch.detectors.speed.shift import Shift
from rankwatch.detectors.speed.slow_flows import LOSS_RATIO, Blame, Flows
from rankwatch.detectors.words import locate
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import Link, NodeReport
from rankwatch.state.job import Job

CLEAR_SECONDS = 10.0  # Longer than the intervals of one reading, so that one quiet interval doesn't end a finding.
SETTLING_SECONDS = 15.0  # After this long, every node's reading is wholly from after a fault began.
RECENT_SECONDS = 3.0  # The training time over which the ranks' waiting is measured.
MIN_LOST_RATIO = 0.05  # A link that costs less of the job's time, or that compute hides, holds nobody back.
MAX_LOST_RATIO = 0.99
USED_SHARE = 0.1  # A link with this share of the traffic of the node's busiest link is one that the job uses.
NARROW_SHARE = 0.8  # A node whose links add up to less than this share of the usual speed has a slow or missing link.
ERROR_FACTOR = 10  # A link is suspect with this many times the median number of errors, and at least this many.
MANY_ERRORS = 1000  # With this many in a minute, a link is to blame even if it was as bad when the job started.
ADVICE = "Exclude that node, and have its cable, switch port and any rate limit checked."


@dataclass(frozen=True)
class _Suspect:
    lost_ratio: float  # The share of all time that its link takes more than a healthy one would.
    text: str
    details: tuple[tuple[str, str], ...] = ()


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    if len(job.nodes) < 2 or (waiting := _waiting_ratio(job)) < MIN_LOST_RATIO:
        return []
    earlier = {finding.nodes[0]: finding for finding in open_findings if finding.kind is Kind.SLOW_LINK}
    reports = _reports(job)
    flows = _flows(reports)
    blamed = flows.blame(flows.slow_throughout(), earlier)
    suspects = _with_errors(job, reports, earlier) | _narrow(reports)
    suspects |= {node: _from_flow(node, blame, earlier.get(node)) for node, blame in blamed.items()}
    return [
        _finding(job, reports[node], suspect, min(suspect.lost_ratio, waiting, MAX_LOST_RATIO), earlier.get(node))
        for node, suspect in suspects.items()
    ]


def may_explain(shift: Shift, job: Job, open_findings: Sequence[Finding]) -> bool:
    """Whether a rise in step time should go unreported, since a node is named for it or is about to be."""
    if len(shift.grown) or Kind.SLOW_LINK in job.settings.ignore or len(job.nodes) < 2:
        return False
    if first_of(Kind.SLOW_LINK, open_findings):
        return True
    flows = _flows(_reports(job))
    is_new = shift.step_times.counted_seconds[shift.after].sum() < SETTLING_SECONDS
    return bool(flows.slow_lately()) and (is_new or not flows.slow_throughout())


def explains(slowdown: Finding, findings: Sequence[Finding]) -> bool:
    """Whether a `slow_link` among the findings is the same fault as this slowdown."""
    return slowdown.cause == "network" and first_of(Kind.SLOW_LINK, findings) is not None


def _reports(job: Job) -> dict[str, NodeReport]:
    """The last report of each node that has ranks, and has been heard from lately."""
    names = job.peer_groups.by_node
    return {
        node.report.node: node.report
        for node in job.nodes.values()
        if node.is_fresh(job.now) and node.report.node in names
    }


def _flows(reports: dict[str, NodeReport]) -> Flows:
    return Flows({node: report.network for node, report in reports.items() if report.network})


def _waiting_ratio(job: Job) -> float:
    """The share of recent time in which every rank waited. A slow link can't have cost more."""
    step_times = job.step_times
    records = job.rank_records
    if not records or not job.peer_groups.sees_waiting:
        return 1.0
    ratio, step_seconds = 0.0, 0.0
    if len(step_times):
        rows = min(step_times.rows_covering(RECENT_SECONDS, 1), len(step_times))
        step_seconds = float(step_times.seconds[-rows:].mean())
        ratio = float(step_times.waiting[:, -rows:].min(axis=0).mean()) / max(step_seconds, 1e-9)
    # Behind a very slow link a step may not end for minutes, so there are no rows to show the waiting.
    is_overdue = records[0].step_age(job.now) > max(RECENT_SECONDS, 2 * step_seconds) or not len(step_times)
    return 1.0 if is_overdue and all(record.report.waiting_in for record in records) else ratio


def _from_flow(node: str, blame: Blame, before: Finding | None) -> _Suspect:
    slow, path = blame.slow, blame.slow.path
    what = f"sends to {path.receiver}" if node == path.sender else f"receives from {path.sender}"
    text = f"it {what} at {bandwidth(slow.bytes_per_second)}"
    if np.isfinite(slow.usual_bytes_per_second):
        text += f", where other nodes reach {bandwidth(slow.usual_bytes_per_second)}"
    if path.loss_ratio >= LOSS_RATIO:
        text += f", and {path.loss_ratio:.1%} of it is retransmitted"
    reason = blame.reason or (dict(before.details).get("why") if before else None)
    return _Suspect(slow.excess_ratio, text, (("why", reason),) if reason else ())


def _used_links(report: NodeReport) -> list[Link]:
    least = USED_SHARE * max((link.bytes_per_second or 0.0 for link in report.links), default=0.0)
    return [link for link in report.links if (link.bytes_per_second or 0.0) >= least > 0]


def _narrow(reports: dict[str, NodeReport]) -> dict[str, _Suspect]:
    """The nodes that have a link at a lower speed than others do, or fewer links in use, and that keep them busy.

    This needs no sockets, so it covers InfiniBand and RoCE. Traffic that is spread evenly waits for the slowest link.
    """
    speeds: dict[str, float] = {}
    busiest: dict[str, tuple[float, Link, int]] = {}
    for node, report in reports.items():
        links = _used_links(report)
        if links and all(link.speed_bytes_per_second for link in links):
            slowest = min(links, key=lambda link: link.speed_bytes_per_second or 0.0)
            speeds[node] = len(links) * (slowest.speed_bytes_per_second or 0.0)
            busiest[node] = sum(link.bytes_per_second or 0.0 for link in links), slowest, len(links)
    if len(speeds) < 2:
        return {}
    usual = median_high(speeds.values())
    suspects = {}
    for node, speed in speeds.items():
        rate, link, count = busiest[node]
        if speed < NARROW_SHARE * usual and (lost := rate / speed - rate / usual) >= MIN_LOST_RATIO:
            own = f"{link.name} runs at {speed / count * 8e-9:g} Gb/s"
            if count > 1:
                own += f", so its {count} links in use carry {speed * 8e-9:g} Gb/s"
            suspects[node] = _Suspect(lost, f"{own}, where other nodes have {usual * 8e-9:g} Gb/s")
    return suspects


def _with_errors(job: Job, reports: dict[str, NodeReport], earlier: dict[str, Finding]) -> dict[str, _Suspect]:
    """The nodes with far more link errors than others. A few cost nothing, so the job must also have slowed down."""
    worst = {
        node: max(links, key=lambda link: link.recent_errors)
        for node, report in reports.items()
        if (links := _used_links(report))
    }
    least = ERROR_FACTOR * max(median_low([link.recent_errors for link in worst.values()] or [0]), 1)
    suspects = {}
    for node, link in worst.items():
        if link.recent_errors < least:
            continue
        if node in earlier or link.recent_errors >= MANY_ERRORS:
            lost = earlier[node].evidence["lost_ratio"] if node in earlier else 1.0
        elif (shift := find_rise(job)) is not None and not len(shift.grown):
            lost = 1 - 1 / shift.ratio
        else:
            continue
        suspects[node] = _Suspect(lost, f"{link.name} had {plural(link.recent_errors, 'error')} in the last minute")
    return suspects


def _finding(job: Job, report: NodeReport, suspect: _Suspect, lost_ratio: float, before: Finding | None) -> Finding:
    if before is not None and lost_ratio < before.evidence["lost_ratio"]:
        return before  # While the link recovers, the finding keeps the figures of the fault.
    records = job.peer_groups.by_node[report.node]
    ranks = tuple(record.rank for record in records)
    evidence: dict[str, Any] = {"lost_ratio": lost_ratio, "links": [link.whole() for link in report.links]}
    if (network := report.network) is not None:
        evidence |= network.whole() | {"flows": [flow.whole() for flow in network.flows]}
    return Finding(
        kind=Kind.SLOW_LINK,
        severity=Severity.WARNING,
        ranks=ranks,
        nodes=(report.node,),
        phase=Phase.WAIT,
        step=before.step if before else records[0].report.steps,
        slowdown_ratio=round(1 / (1 - lost_ratio), 3),
        summary=f"the network of {report.node} holds the others back, which costs {lost_ratio:.0%} of every step",
        advice=ADVICE,
        details=(("culprit", locate(job, ranks)), ("link", suspect.text), *suspect.details),
        evidence=evidence,
    )


DETECTOR = Detector(kinds={Kind.SLOW_LINK}, detect=detect, clear_after_seconds=CLEAR_SECONDS)
