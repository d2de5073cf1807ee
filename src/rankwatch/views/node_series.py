"""The series by which each node of a large job stands for its ranks, GPUs and links.

Writing them all takes a second at 16,384 ranks, so they are written in turns, ahead of any scrape.
"""

import math
from collections.abc import Iterable, Iterator

from rankwatch.schema.report import NodeReport
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord
from rankwatch.views import catalog
from rankwatch.views.exposition import labels, series

STALE_TURNS = 2  # Series that have missed this many turns are written at the scrape.
MAX_TURN_SECONDS = 1.0  # A late tick does no more than this much of the work, or the next would be later still.

Lines = dict[str, str]  # By metric.


def is_by_node(job: Job) -> bool:
    return job.world_size > job.settings.series_ranks


def heard_reports(job: Job, agents: Iterable[str]) -> list[NodeReport]:
    nodes = (job.nodes[agent] for agent in agents if agent in job.nodes)
    return [node.report for node in nodes if node.is_fresh(job.now) or node.report.ended]


class NodeSeries:
    def __init__(self, run: str) -> None:
        self._run = run
        self._written: dict[str, tuple[float, Lines]] = {}  # By node, the oldest first.
        self._refreshed_at = -math.inf

    def refresh(self, job: Job) -> None:
        """Write the share of the nodes whose turn has come since the last call."""
        since, self._refreshed_at = self._refreshed_at, job.now
        if not (is_by_node(job) and job.unhurried_seconds):
            return
        nodes = job.peer_groups.by_node
        share = min(job.now - since, MAX_TURN_SECONDS) / job.unhurried_seconds
        oldest = [
            *(node for node in nodes if node not in self._written),
            *(node for node in self._written if node in nodes),
        ]
        for node in oldest[: math.ceil(share * len(nodes))]:
            self._write(job, node, nodes[node])

    def current(self, job: Job) -> Iterator[Lines]:
        stale_at = job.now - STALE_TURNS * job.unhurried_seconds
        for node, records in job.peer_groups.by_node.items() if is_by_node(job) else ():
            written_at, lines = self._written.get(node, (-math.inf, {}))
            yield lines if written_at > stale_at else self._write(job, node, records)

    def _write(self, job: Job, node: str, records: list[RankRecord]) -> Lines:
        reports = heard_reports(job, dict.fromkeys(record.agent for record in records))
        used = {record.report.gpu for record in records}
        # Two agents on a node report the same cards and links.
        gpus = list({gpu.index: gpu for report in reports for gpu in report.gpus if gpu.index in used}.values())
        links = list({link.name: link for report in reports for link in report.links}.values())
        memories = [report.memory for report in reports if report.memory]
        labelled = labels(run=self._run, node=node)
        lines = {metric.name: series(metric, labelled, records) for metric in catalog.RANK_METRICS}
        lines |= {metric.name: series(metric, labelled, memories) for metric in catalog.NODE_METRICS}
        lines |= {metric.name: series(metric, labelled, links) for metric in catalog.LINK_METRICS}
        lines |= {metric.name: series(metric, labelled, gpus) for metric in catalog.GPU_METRICS}
        self._written.pop(node, None)
        self._written[node] = job.now, lines
        return lines
