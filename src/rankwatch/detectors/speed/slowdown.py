"""`slowdown`: the whole job is clearly slower than it was, for the same work."""

from collections import Counter
from collections.abc import Sequence

from rankwatch.base.text import plural
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.speed.causes import Explanation, explain
from rankwatch.detectors.speed.shift import Shift, find_shift, still_slow
from rankwatch.detectors.words import LISTED_NODES, cost
from rankwatch.schema.finding import Finding, Kind, first_of
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import Link
from rankwatch.state.job import Job
from rankwatch.state.step_times import severity_of

LINK_ERROR_FACTOR = 10  # A link is suspect with this many times the median link's errors, and at least this many.


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    step_times = job.step_times
    if before := first_of(Kind.SLOWDOWN, open_findings):
        return still_slow(step_times, before)
    shift = find_shift(step_times)
    if shift is None or not (shift.everyone or not job.peer_groups.sees_waiting):
        return []
    step = int(step_times.step[shift.after][0])
    summary = f"steps have taken {shift.ratio - 1:.0%} longer since step {step}"
    suspect_links = _suspect_links(job) if not len(shift.grown) else {}
    why = _why(job, shift, suspect_links) if job.peer_groups.sees_waiting else None
    if why is not None:
        summary += f": every rank spends {why.amount()}"
    return [
        Finding(
            kind=Kind.SLOWDOWN,
            severity=severity_of(shift.ratio),
            nodes=tuple(sorted(suspect_links)),
            phase=why.phase if why else None,
            cause=why.cause if why else None,
            step=step,
            slowdown_ratio=shift.ratio,
            summary=summary,
            advice=why.advice if why else "Look for what changed at that step.",
            details=(cost(shift.seconds, shift.ratio), *(why.details if why else ())),
            evidence=shift.evidence | (why.evidence if why else {}),
        )
    ]


def _why(job: Job, shift: Shift, suspect_links: dict[str, str]) -> Explanation:
    """Explain the rise by the ranks' own work or, if none of that grew, by the network."""
    if len(shift.grown):
        return explain(job, tuple(job.step_times.ranks[shift.grown].tolist()), None, shift.excess)
    suspects = [("link", f"{node}: {text}") for node, text in list(suspect_links.items())[:LISTED_NODES]]
    links = {node.report.node: node.report.links for node in job.nodes.values()}
    shown = {
        node: [link.whole() for link in links[node]]
        for node in [*suspect_links, *links][: len(suspect_links) + LISTED_NODES]
    }
    return Explanation(
        Phase.WAIT,
        shift.seconds - shift.usual_seconds,
        shift.seconds - shift.usual_seconds,
        "network",
        "Check that link's cable and switch port, or exclude its node."
        if suspect_links
        else "Look for congestion from other jobs, and for a link that has fallen back to a lower speed.",
        (("cause", "the network: no rank's own work grew"), *suspects),
        {"links": shown},
    )


def _suspect_links(job: Job) -> dict[str, str]:
    """Describe, by node, each link that is slower or has far more errors than those of its name on other nodes."""
    by_name: dict[str, list[tuple[str, Link]]] = {}
    for node in job.nodes.values():
        for link in node.report.links:
            by_name.setdefault(link.name, []).append((node.report.node, link))
    odd = {}
    for links in by_name.values():
        speeds = Counter(link.speed_bytes_per_second for _, link in links if link.speed_bytes_per_second)
        usual_speed = max(speeds, key=lambda speed: (speeds[speed], speed), default=0.0)
        usual_errors = sorted(link.recent_errors for _, link in links)[(len(links) - 1) // 2]
        for name, link in links:
            if link.speed_bytes_per_second and link.speed_bytes_per_second < usual_speed:
                own, usual = link.speed_bytes_per_second * 8e-9, usual_speed * 8e-9
                odd[name] = f"{link.name} runs at {own:g} Gb/s, and others at {usual:g}"
            elif link.recent_errors >= LINK_ERROR_FACTOR * max(usual_errors, 1):
                odd[name] = f"{link.name} had {plural(link.recent_errors, 'error')} in the last minute"
    return odd


DETECTOR = Detector(kinds={Kind.SLOWDOWN}, detect=detect, every_tick=True)
