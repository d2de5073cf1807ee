"""`slowdown`: the whole job is clearly slower than it was, for the same work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rankwatch.base.text import plural
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.speed import slow_link
from rankwatch.detectors.speed.causes import CREEP_ADVICE, Explanation, explain_rise
from rankwatch.detectors.speed.creep import find_rise
from rankwatch.detectors.speed.loaders import are_equally_slow
from rankwatch.detectors.speed.shift import Shift, still_slow
from rankwatch.detectors.words import LISTED_NODES, cost
from rankwatch.schema.finding import Finding, Kind, first_of
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import Link
from rankwatch.state.job import Job
from rankwatch.state.step_times import severity_of


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    if before := first_of(Kind.SLOWDOWN, open_findings):
        return [_with_current_rise(finding) for finding in still_slow(job.step_times, before)]
    shift = find_rise(job)
    if shift is None:
        return []
    # If all loaders have slowed, only the ranks whose loaders are behind wait for data, and the rest wait for those.
    if not (
        shift.everyone or not job.peer_groups.sees_waiting or (shift.phase is Phase.DATA and are_equally_slow(job))
    ):
        return []
    if slow_link.may_explain(shift, job, open_findings):
        return []
    summary = _rise(shift.ratio, shift.step, creeps=shift.creeps)
    suspect_links = _suspect_links(job) if not len(shift.grown) else {}
    why = _why(job, shift, suspect_links) if job.peer_groups.sees_waiting else None
    if why is not None:
        summary += f": every rank spends {why.amount()}" if not shift.creeps else f", mostly in {why.phase.value}"
    return [
        Finding(
            kind=Kind.SLOWDOWN,
            severity=severity_of(shift.ratio),
            nodes=tuple(sorted(suspect_links)),
            phase=why.phase if why else None,
            cause=why.cause if why else None,
            step=shift.step,
            slowdown_ratio=shift.ratio,
            summary=summary,
            advice=_advice(shift, why),
            details=(cost(shift.seconds, shift.ratio), *(why.details if why else ())),
            evidence=shift.evidence | (why.evidence if why else {}),
        )
    ]


def _rise(ratio: float, step: int, *, creeps: bool) -> str:
    if creeps:
        return f"steps have grown {ratio - 1:.0%} longer, little by little since step {step}"
    return f"steps have taken {ratio - 1:.0%} longer since step {step}"


def _with_current_rise(finding: Finding) -> Finding:
    """A creep goes on after it is reported, so its summary follows its ratio."""
    if not finding.evidence.get("creeps") or finding.slowdown_ratio is None or finding.step is None:
        return finding
    phase = f", mostly in {finding.phase.value}" if finding.phase else ""
    return replace(finding, summary=_rise(finding.slowdown_ratio, finding.step, creeps=True) + phase)


def _advice(shift: Shift, why: Explanation | None) -> str:
    if shift.creeps and (why is None or not (why.cause or why.evidence["on_device"])):
        return CREEP_ADVICE
    return why.advice if why else "Look for what changed at that step."


def _why(job: Job, shift: Shift, suspect_links: dict[str, str]) -> Explanation:
    """Explain the rise by the ranks' own work or, if none of that grew, by the network."""
    if len(shift.grown):
        return explain_rise(job, shift, None)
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
            elif link.recent_errors >= slow_link.ERROR_FACTOR * max(usual_errors, 1):
                odd[name] = f"{link.name} had {plural(link.recent_errors, 'error')} in the last minute"
    return odd


DETECTOR = Detector(kinds={Kind.SLOWDOWN}, detect=detect, every_tick=True, is_explained=slow_link.explains)
