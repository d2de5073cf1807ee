"""`node_lost`: a node's agent has gone silent while it had ranks at work."""

from collections.abc import Sequence

from rankwatch.base.text import duration, plural
from rankwatch.detectors.liveness.rank_lost import abnormal_ends
from rankwatch.detectors.words import locate
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import NODE_LOST_SECONDS
from rankwatch.state.departure import Part
from rankwatch.state.job import Job
from rankwatch.state.track import FRESH_SECONDS


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    known = [finding for finding in open_findings if finding.kind is Kind.NODE_LOST]
    named = {rank for finding in known for rank in finding.ranks}
    ends = abnormal_ends(job)
    # A job that is over can't wait out the silence. Its ranks' broken connections are proof enough.
    cut_at = ends[0].at if job.is_over and ends and ends[0].part in (Part.CUT_OFF, Part.FAILED) else None
    lost = [
        track
        for track in job.tracks
        if track.report.alive
        and track.report.state is not RankState.FINISHED
        and (
            job.silent_seconds(track) >= NODE_LOST_SECONDS
            or (cut_at is not None and track.seen_at < cut_at)
            or (track.rank in named and track.seen_at < job.now - FRESH_SECONDS / 2)
        )
    ]
    if not lost or not job.nodes:
        return known if lost else []
    ranks, nodes = tuple(track.rank for track in lost), tuple(sorted({track.node for track in lost}))
    seconds = min(job.silent_seconds(track) for track in lost)
    others = [track for track in job.tracks if track.is_fresh(job.now) and track.report.alive]
    if any(track.step_age(job.now) < seconds / 2 for track in others):
        effect = "training goes on, but those ranks are unwatched"
        advice = "Check the network from there to rank 0's node, and that the agent isn't stopped."
    else:
        effect = (
            "the other ranks have stopped training" if len(lost) < len(job.tracks) else "nothing is known of the job"
        )
        advice = "Check that it is up and on the network, and exclude it when you restart."
    subject = f"{nodes[0]} has" if len(nodes) == 1 else f"{plural(len(nodes), 'node')} have"
    return [
        Finding(
            kind=Kind.NODE_LOST,
            severity=Severity.CRITICAL,
            ranks=ranks,
            nodes=nodes,
            step=min(track.report.steps for track in lost),
            summary=f"{subject} been silent for {duration(seconds)}",
            advice=advice,
            details=(("culprit", locate(job, ranks)), ("effect", effect)),
            evidence={"seconds": seconds},
        )
    ]
