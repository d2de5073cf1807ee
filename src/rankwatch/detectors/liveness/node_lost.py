"""`node_lost`: a node's agent has stopped reporting while its ranks were running."""

from collections.abc import Sequence

from rankwatch.base.text import duration, plural, size
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.liveness.rank_lost import abnormal_ends
from rankwatch.detectors.words import locate
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import NODE_LOST_SECONDS, NodeMemory
from rankwatch.state.job import Job
from rankwatch.state.rank_exit import ExitKind
from rankwatch.state.rank_record import FRESH_SECONDS

# With less than this share of its memory left in its last report, a silent node has probably run out. A job can
# allocate that much in the second before the next report.
LOW_MEMORY_SHARE = 0.1


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    known = [finding for finding in open_findings if finding.kind is Kind.NODE_LOST]
    named = {rank for finding in known for rank in finding.ranks}
    ends = abnormal_ends(job)
    # Once the job is over, there is no time to wait for `NODE_LOST_SECONDS`. A node that hasn't reported since the
    # other ranks lost their connections counts as lost.
    cut_at = ends[0].at if job.is_over and ends and ends[0].kind in (ExitKind.CUT_OFF, ExitKind.FAILED) else None
    lost = [
        record
        for record in job.rank_records
        if record.report.alive
        and record.report.state is not RankState.FINISHED
        and (
            job.silent_seconds(record) >= NODE_LOST_SECONDS
            or (cut_at is not None and record.seen_at < cut_at)
            or (record.rank in named and record.seen_at < job.now - FRESH_SECONDS / 2)
        )
    ]
    if not lost or not job.nodes:
        return UNDECIDED if lost else []
    ranks, nodes = tuple(record.rank for record in lost), tuple(sorted({record.node for record in lost}))
    seconds = min(job.silent_seconds(record) for record in lost)
    others = [record for record in job.rank_records if record.is_fresh(job.now) and record.report.alive]
    memory = None
    if any(record.step_age(job.now) < seconds / 2 for record in others):
        effect = "training goes on, but those ranks are unwatched"
        advice = "Check the network from there to rank 0's node, and that the agent isn't stopped."
    else:
        effect = (
            "the other ranks have stopped training"
            if len(lost) < len(job.rank_records)
            else "nothing is known of the job"
        )
        advice = "Check that it is up and on the network, and exclude it when you restart."
        if memory := _fullest_container(job, {record.agent for record in lost}):
            advice = f"If `kubectl describe pod` says OOMKilled, raise its memory limit. Otherwise: {advice}"
    ran_out = memory is not None and memory.available_bytes < LOW_MEMORY_SHARE * memory.limit_bytes
    details = [("culprit", locate(job, ranks)), ("effect", effect)]
    if memory is not None:
        left = f"{size(memory.available_bytes)} of {size(memory.limit_bytes)} was left in its last report"
        details.append(("memory", f"{left}. Running out kills its whole container, with rankwatch"))
    subject = f"{nodes[0]} has" if len(nodes) == 1 else f"{plural(len(nodes), 'node')} have"
    return [
        Finding(
            kind=Kind.NODE_LOST,
            severity=Severity.CRITICAL,
            ranks=ranks,
            nodes=nodes,
            step=min(record.report.steps for record in lost),
            cause="oom" if ran_out else None,
            summary=f"{subject} been silent for {duration(seconds)}" + ", and probably ran out of memory" * ran_out,
            advice=advice,
            details=tuple(details),
            evidence={"seconds": seconds},
        )
    ]


def _fullest_container(job: Job, agents: set[str]) -> NodeMemory | None:
    """The last memory reading with the least left, of those nodes whose agent would not survive an OOM kill."""
    readings = (job.nodes[agent].report.memory for agent in agents if agent in job.nodes)
    at_risk = [memory for memory in readings if memory and memory.kills_all and memory.limit_bytes]
    return min(at_risk, key=lambda memory: memory.available_bytes / memory.limit_bytes, default=None)


DETECTOR = Detector(kinds={Kind.NODE_LOST}, detect=detect)
