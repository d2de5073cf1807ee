"""Renders a job in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from statistics import fmean
from typing import TypeVar

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from rankwatch.detectors.job import Job
from rankwatch.detectors.tally import STEP_BOUNDS_SECONDS
from rankwatch.detectors.track import FRESH_SECONDS
from rankwatch.schema.finding import Finding, State
from rankwatch.schema.report import GpuReading
from rankwatch.views import catalog
from rankwatch.views.catalog import Metric

T = TypeVar("T")
Labels = dict[str, str]

PREFIX = "rankwatch_"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
RESOLVED_SHOWN_SECONDS = 300.0  # Long enough for any scrape interval to see the 0.
_COMBINE = {"mean": fmean, "sum": sum, "max": max}


def render(job: Job, findings: Sequence[Finding], *, run: str, wall_time: float) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_JobCollector(job, findings, run, wall_time))
    return generate_latest(registry)


class _JobCollector(Collector):
    def __init__(self, job: Job, findings: Sequence[Finding], run: str, wall_time: float) -> None:
        self._job, self._run = job, run
        self._findings = [f for f in findings if wall_time - (f.resolved_at or wall_time) < RESOLVED_SHOWN_SECONDS]
        self._open = [finding for finding in findings if finding.state is State.OPEN]
        limit = job.settings.series_ranks
        self._by_node = job.world_size > limit
        blamed = sorted({rank for finding in self._open for rank in finding.ranks})[: max(limit, 64)]
        self._detailed = set(blamed if self._by_node else range(job.world_size))

    def collect(self) -> Iterator[Family]:
        job = self._job
        ranks = [({"node": t.node, "rank": str(t.rank)}, t) for t in job.tracks if t.rank in self._detailed]
        nodes = [
            node.report for node in job.nodes.values() if job.now - node.seen_at <= FRESH_SECONDS or node.report.ended
        ]
        yield from self._families(catalog.JOB_METRICS, [({}, job)])
        yield self._histogram()
        yield from self._families(
            catalog.RANK_METRICS, ranks + [({"node": t.node}, t) for t in job.tracks if self._by_node]
        )
        yield from self._families(catalog.NODE_METRICS, [({"node": n.node}, n.memory) for n in nodes if n.memory])
        links = [
            ({"node": n.node} | ({} if self._by_node else {"link": link.name}), link) for n in nodes for link in n.links
        ]
        yield from self._families(catalog.LINK_METRICS, links)
        users: dict[tuple[str, int | None], list[int]] = {}
        for track in job.tracks:
            users.setdefault((track.node, track.report.gpu), []).append(track.rank)
        cards = {(n.node, gpu.index): gpu for n in nodes for gpu in n.gpus}  # Two agents on a node report the same.
        gpus = [pair for key, gpu in cards.items() for pair in self._gpu(key[0], gpu, users.get(key))]
        yield from self._families(catalog.GPU_METRICS, gpus)
        yield from self._finding_families()

    def _gpu(self, node: str, gpu: GpuReading, ranks: list[int] | None) -> Iterator[tuple[Labels, GpuReading]]:
        labels = {"node": node, "gpu": str(gpu.index), "uuid": gpu.uuid}
        if self._by_node and ranks:
            yield {"node": node}, gpu
        if not self._by_node and not ranks:
            yield labels, gpu
        for rank in self._detailed.intersection(ranks or ()):
            yield labels | {"rank": str(rank)}, gpu

    def _families(self, metrics: Iterable[Metric[T]], subjects: list[tuple[Labels, T]]) -> Iterator[Family]:
        for metric in metrics:
            series = [
                (labels | dict(zip(metric.labels, further, strict=True)), float(value))
                for labels, subject in subjects
                for further, value in metric.read(subject)
                if value is not None
            ]
            if series:
                yield self._family(metric.name, metric.meaning, series, metric.combine)

    def _family(self, name: str, meaning: str, series: Iterable[tuple[Labels, float]], combine: str) -> Family:
        """Values with the same labels are combined, so there is never a duplicate series."""
        family = Family(
            PREFIX + name.removesuffix("_total"), meaning, "counter" if name.endswith("_total") else "gauge"
        )
        merged: dict[tuple[tuple[str, str], ...], list[float]] = {}
        for labels, value in series:
            merged.setdefault(tuple(labels.items()), []).append(value)
        for pairs, values in merged.items():
            value = values[0] if len(values) == 1 else _COMBINE[combine](values)  # type: ignore[operator]
            family.add_sample(PREFIX + name, {"run": self._run, **dict(pairs)}, value)
        return family

    def _histogram(self) -> Family:
        name, meaning = catalog.STEP_DURATION
        tally = self._job.tally
        buckets = zip([*map(str, STEP_BOUNDS_SECONDS), "+Inf"], accumulate(tally.step_counts), strict=True)
        family = HistogramMetricFamily(PREFIX + name, meaning, labels=["run"])
        family.add_metric([self._run], list(buckets), tally.step_seconds)
        return family

    def _finding_families(self) -> Iterator[Family]:
        states = [(labels, float(f.state is State.OPEN)) for f in self._findings for labels in self._labels(f)]
        yield self._family(*catalog.FINDING_OPEN, states, "max")
        opened = [(labels, finding) for finding in self._open for labels in self._labels(finding)]
        details = [
            (labels | {"phase": f.phase.value if f.phase else "", "cause": f.cause or ""}, 1.0) for labels, f in opened
        ]
        yield self._family(*catalog.FINDING_INFO, details, "max")
        ratios = [(labels, finding.slowdown_ratio) for labels, finding in opened if finding.slowdown_ratio]
        yield self._family(*catalog.FINDING_RATIO, ratios, "max")

    def _labels(self, finding: Finding) -> list[Labels]:
        """A series for each culprit. To Prometheus, an empty label is one that isn't there."""
        places: list[tuple[object, ...]] = [(place.node, place.rank, place.gpu) for place in finding.places]
        places = places or [(node, None, None) for node in finding.nodes or [None]]
        values = [(finding.kind.value, finding.severity.value, *place) for place in places]
        return [
            {
                label: "" if value is None else str(value)
                for label, value in zip(catalog.FINDING_LABELS, row, strict=True)
            }
            for row in values
        ]
