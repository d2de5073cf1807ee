"""In a job of more than `series_ranks` ranks, one set of series per node replaces those of its ranks, GPUs and links.

Updating them all takes over half a second at 16,384 ranks. So each tick updates a share of the nodes, and a scrape
only joins their cached text.
"""

import math
from collections.abc import Iterable

from rankwatch.schema.report import GpuReading, Link, NodeMemory, NodeReport
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord
from rankwatch.views import catalog
from rankwatch.views.exposition import Labels, SeriesCache, Subjects, labels

STALE_TURNS = 2  # One late turn is normal under load. A node that has missed this many is updated by the scrape.
MAX_TURN_SECONDS = 1.0  # A late tick catches up on at most this much time, or the next would be later still.
# A node's first lines take about 1 ms, so this keeps a scrape under a second just after the hub has started.
# The other nodes' series appear when their turn comes.
MAX_NEW_NODES_PER_SCRAPE = 512


def is_by_node(job: Job) -> bool:
    """Whether the job is too large for every rank to have its own series."""
    return job.world_size > job.settings.series_ranks


def heard_reports(job: Job, agents: Iterable[str]) -> list[NodeReport]:
    """The last report of each of these agents, leaving out those that have gone silent."""
    nodes = (job.nodes[agent] for agent in agents if agent in job.nodes)
    return [node.report for node in nodes if node.is_fresh(job.now) or node.report.ended]


class NodeSeries:
    """Keeps the nodes' series up to date in `cache`, which a scrape also uses for all other series."""

    def __init__(self, run: str) -> None:
        self.cache = SeriesCache()
        self._run = run
        self._updated: dict[str, tuple[float, Labels]] = {}  # By node, the oldest first: when, and its labels.
        self._refreshed_at = -math.inf

    def refresh(self, job: Job) -> None:
        """Update the share of the nodes whose turn has come since the last call."""
        since, self._refreshed_at = self._refreshed_at, job.now
        if not (is_by_node(job) and job.full_scan_seconds):
            return
        nodes = job.peer_groups.by_node
        share = min(job.now - since, MAX_TURN_SECONDS) / job.full_scan_seconds
        oldest = [
            *(node for node in nodes if node not in self._updated),
            *(node for node in self._updated if node in nodes),
        ]
        self._update(job, oldest[: math.ceil(share * len(nodes))])

    def current(self, job: Job) -> list[Labels]:
        """Update the nodes that are overdue, and return the labels of all nodes that have series in the cache."""
        nodes = job.peer_groups.by_node if is_by_node(job) else {}
        self._updated = {node: updated for node, updated in self._updated.items() if node in nodes}
        stale_at = job.now - STALE_TURNS * job.full_scan_seconds
        stale = [node for node, (updated_at, _) in self._updated.items() if updated_at <= stale_at]
        new = [node for node in nodes if node not in self._updated]
        self._update(job, stale + (new[:MAX_NEW_NODES_PER_SCRAPE] if job.full_scan_seconds else new))
        return [self._updated[node][1] for node in nodes if node in self._updated]

    def _update(self, job: Job, nodes: list[str]) -> None:
        ranks: Subjects[RankRecord] = {}
        memories: Subjects[NodeMemory] = {}
        links: Subjects[Link] = {}
        gpus: Subjects[GpuReading] = {}
        for node in nodes:
            _, own = self._updated.pop(node, None) or (None, labels(run=self._run, node=node))
            self._updated[node] = job.now, own
            records = ranks[own] = job.peer_groups.by_node[node]
            reports = heard_reports(job, dict.fromkeys(record.agent for record in records))
            used = {record.report.gpu for record in records}
            # Two agents on a node report the same GPUs and links.
            gpus[own] = list({gpu.index: gpu for each in reports for gpu in each.gpus if gpu.index in used}.values())
            links[own] = list({link.name: link for report in reports for link in report.links}.values())
            memories[own] = [report.memory for report in reports if report.memory]
        self.cache.update(catalog.RANK_METRICS, ranks)
        self.cache.update(catalog.NODE_METRICS, memories)
        self.cache.update(catalog.LINK_METRICS, links)
        self.cache.update(catalog.GPU_METRICS, gpus)
