"""Renders a job as Prometheus metrics."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

from rankwatch.schema.advice import AdviceReport
from rankwatch.schema.finding import Finding, State
from rankwatch.schema.report import GpuReading, Link, NodeMemory
from rankwatch.state.job import Job
from rankwatch.state.job_totals import STEP_BOUNDS_SECONDS
from rankwatch.state.rank_record import RankRecord
from rankwatch.views import catalog
from rankwatch.views.catalog import Metric
from rankwatch.views.exposition import Labels, Subjects, family, histogram, labels
from rankwatch.views.node_series import NodeSeries, heard_reports, is_by_node
from rankwatch.views.run_metrics import RunFacts, run_families

T = TypeVar("T")

RESOLVED_SHOWN_SECONDS = 300.0  # Long enough for any scrape interval to see the 0.
MIN_BLAMED_RANKS = 64  # This many ranks in findings keep their own series, however low `series_ranks` is.


def render(
    job: Job,
    findings: Sequence[Finding],
    *,
    run: str,
    wall_time: float,
    nodes: NodeSeries | None = None,
    advice: AdviceReport | None = None,
    facts: RunFacts | None = None,
) -> bytes:
    """The body of `/metrics`. Pass the same `nodes` to every call, since it caches the series' text."""
    opened = [finding for finding in findings if finding.state is State.OPEN]
    shown = [f for f in findings if wall_time - (f.resolved_at or wall_time) < RESOLVED_SHOWN_SECONDS]
    nodes = nodes or NodeSeries(run)
    cache, by_node = nodes.cache, nodes.current(job)

    def families(metrics: Sequence[Metric[T]], subjects: Subjects[T], cached: Sequence[Labels] = ()) -> list[str]:
        cache.update(metrics, subjects)
        return [cache.family(metric, [*subjects, *cached]) for metric in metrics]

    records = _detailed(job, opened)
    memories, links = _hosts(job, run)
    parts = [
        *families(catalog.JOB_METRICS, {labels(run=run): [job]}),
        *families(catalog.ADVICE_METRICS, {labels(run=run): [advice]} if advice else {}),
        *run_families(facts or RunFacts(), findings, run=run, world_size=job.world_size),
        _histogram(job, run),
        *families(catalog.RANK_METRICS, {labels(run=run, node=t.node, rank=t.rank): [t] for t in records}, by_node),
        *families(catalog.NODE_METRICS, memories, by_node),
        *families(catalog.LINK_METRICS, links, by_node),
        *families(catalog.GPU_METRICS, _gpus(job, records, run), by_node),
        *_finding_families(shown, opened, run),
    ]
    return "".join(parts).encode()


def _detailed(job: Job, opened: list[Finding]) -> list[RankRecord]:
    """The ranks that have series of their own: all of them, or in a large job those that findings name."""
    if not is_by_node(job):
        return job.rank_records
    blamed = sorted({rank for finding in opened for rank in finding.ranks if rank < job.world_size})
    return [job.ranks[rank] for rank in blamed[: max(job.settings.series_ranks, MIN_BLAMED_RANKS)] if rank in job.ranks]


def _hosts(job: Job, run: str) -> tuple[Subjects[NodeMemory], Subjects[Link]]:
    """Each node's memory and links. In a large job they are in the nodes' cached series instead."""
    reports = [] if is_by_node(job) else heard_reports(job, job.nodes)  # Two agents on a node report the same.
    return (
        {labels(run=run, node=report.node): [report.memory] for report in reports if report.memory},
        {labels(run=run, node=report.node, link=link.name): [link] for report in reports for link in report.links},
    )


def _gpus(job: Job, records: list[RankRecord], run: str) -> Subjects[GpuReading]:
    """Each GPU once for every rank that uses it. In a small job, an unused GPU is listed without a rank."""
    users: dict[tuple[str, int | None], list[dict[str, int]]] = {}
    for record in records:
        users.setdefault((record.node, record.report.gpu), []).append({"rank": record.rank})
    agents = sorted({record.agent for record in records}) if is_by_node(job) else job.nodes
    unused: list[dict[str, int]] = [] if is_by_node(job) else [{}]
    return {
        labels(run=run, node=report.node, gpu=gpu.index, uuid=gpu.uuid, **user): [gpu]
        for report in heard_reports(job, agents)
        for gpu in report.gpus
        for user in users.get((report.node, gpu.index), unused)
    }


def _histogram(job: Job, run: str) -> str:
    bounds = [*map(str, STEP_BOUNDS_SECONDS), "+Inf"]
    buckets = list(zip(bounds, accumulate(job.totals.step_counts), strict=True))
    return histogram(*catalog.STEP_DURATION, labels(run=run), buckets, job.totals.step_seconds)


def _finding_families(shown: list[Finding], opened: list[Finding], run: str) -> Iterator[str]:
    def greatest(name: str, meaning: str, values: Iterable[tuple[Labels, float]]) -> str:
        """Where findings have the same labels, the series has the greatest of their values."""
        return family(name, meaning, dict(sorted(values, key=lambda pair: pair[1])).items())

    yield greatest(*catalog.FINDING_OPEN, ((own, f.state is State.OPEN) for f in shown for own in _labels(f, run)))
    culprits = [(own, finding) for finding in opened for own in _labels(finding, run)]
    details = [own + labels(phase=f.phase.value if f.phase else None, cause=f.cause) for own, f in culprits]
    yield greatest(*catalog.FINDING_INFO, ((own, 1.0) for own in details))
    yield greatest(*catalog.FINDING_RATIO, ((own, f.slowdown_ratio) for own, f in culprits if f.slowdown_ratio))


def _labels(finding: Finding, run: str) -> list[Labels]:
    """The labels of a finding's series, of which there is one for each culprit."""
    places: list[tuple[object, ...]] = [(place.node, place.rank, place.gpu) for place in finding.places]
    places = places or [(node, None, None) for node in finding.nodes or [None]]
    values = [(finding.kind.value, finding.severity.value, *place) for place in places]
    return [labels(run=run, **dict(zip(catalog.FINDING_LABELS, row, strict=True))) for row in values]
