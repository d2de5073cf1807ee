"""Keeps the history of memory, GPU readings and learning rates, which the step log doesn't hold."""

import math
from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from rankwatch.base.text import name_ranks
from rankwatch.schema.collectives import COLLECTIVES
from rankwatch.schema.overview import Gauges, GpuRow, RateRow, Span
from rankwatch.schema.report import GpuReading, NodeReport
from rankwatch.schema.status import JobPhase
from rankwatch.state.bandwidth import BusBandwidth, bus_bandwidth
from rankwatch.state.buckets import Spans
from rankwatch.state.job import Job

# The wait between readings, so that they take the same share of a core in a job of any size.
READ_SECONDS_PER_RANK = 0.0005
BANDWIDTH_EVERY_SECONDS = 4.0  # Less than the time that one figure covers.
LISTED_GROUPS = 8  # Parameter groups that are shown. Layer-wise decay makes dozens.
LISTED_VALUES = 4  # Different rates that are shown for one group. More than one is already a fault.
_LINES = (
    "node_bytes",
    "rank_bytes",
    "usual_rank_bytes",
    "gpu_bytes",
    "lowest_rate",
    "highest_rate",
    "bus_bytes_per_second",
)


class GaugeHistory:
    def __init__(self) -> None:
        self._spans = Spans(len(_LINES))
        self._read_at: float | None = None
        self._rank_bytes: dict[int, int] = {}
        self._peak_rank_bytes = self._peak_gpu_bytes = self._node_limit_bytes = self._gpu_limit_bytes = 0
        self._nodes: list[NodeReport] = []
        self._bus: BusBandwidth | None = None
        self._bus_at = -math.inf

    def resume(self, saved: Gauges) -> None:
        """Go on from what an earlier hub saved."""
        self._peak_rank_bytes, self._peak_gpu_bytes = saved.peak_rank_bytes or 0, saved.peak_gpu_bytes or 0
        if (series := saved.history.get(Span.RUN)) is not None:
            for index, values in enumerate(zip_longest(*(series.lines.get(name, []) for name in _LINES))):
                start = series.start + index * series.width_seconds
                self._spans.add(start, start + series.width_seconds, np.array(values, float))

    def read(self, job: Job, wall_time: float) -> None:
        """Take a reading, unless the job has ended: by then its memory is freed and its GPUs are idle."""
        since = wall_time if self._read_at is None else self._read_at
        if 0 < wall_time - since < READ_SECONDS_PER_RANK * job.world_size:
            return
        self._read_at = wall_time
        if not job.rank_records or job.phase in (JobPhase.FINISHED, JobPhase.FAILED):
            return
        self._nodes = [node.report for node in job.nodes.values()]
        self._rank_bytes = {rank: size for rank, size in self._rank_bytes.items() if rank < job.world_size}
        for record in job.rank_records:
            if (trainer := record.report.trainer) is not None:
                workers = record.report.workers
                self._rank_bytes[record.rank] = trainer.memory_bytes + (workers.memory_bytes if workers else 0)
        sizes = sorted(self._rank_bytes.values()) or [0]
        memories = [node.memory for node in self._nodes if node.memory]
        node_bytes, self._node_limit_bytes = _fullest(
            [(m.limit_bytes - m.available_bytes, m.limit_bytes) for m in memories]
        )
        used = [(gpu.memory_used_bytes, gpu.memory_total_bytes) for _, gpu, rank in self._gpus(job) if rank is not None]
        gpu_bytes, self._gpu_limit_bytes = _fullest(used)
        self._peak_rank_bytes = max(self._peak_rank_bytes, sizes[-1])
        self._peak_gpu_bytes = max(self._peak_gpu_bytes, gpu_bytes)
        memory = [size or math.nan for size in (node_bytes, sizes[-1], sizes[(len(sizes) - 1) // 2], gpu_bytes)]
        rates = [own[0] for own in _aligned_rates(job) if own] or [math.nan]
        if not 0 <= wall_time - self._bus_at < BANDWIDTH_EVERY_SECONDS:
            self._bus, self._bus_at = bus_bandwidth(job), wall_time
        bus = self._bus.bytes_per_second if self._bus else math.nan
        self._spans.add(since, wall_time, np.array([*memory, min(rates), max(rates), bus]))

    def gauges(self, job: Job) -> Gauges:
        gpus = [_gpu_row(*found) for found in self._gpus(job)]
        gpus.sort(key=lambda gpu: (gpu.rank is None, not gpu.slowed_by, gpu.rank or 0))
        return Gauges(
            history={
                span: buckets.series(dict(zip(_LINES, buckets.means().T, strict=True)))
                for span, buckets in self._spans.distinct().items()
            },
            rank_bytes=dict(self._rank_bytes),
            peak_rank_bytes=self._peak_rank_bytes or None,
            peak_gpu_bytes=self._peak_gpu_bytes or None,
            node_limit_bytes=self._node_limit_bytes or None,
            gpu_limit_bytes=self._gpu_limit_bytes or None,
            gpus=tuple(gpus),
            no_gpus=next((node.no_gpus for node in self._nodes if node.no_gpus), None),
            rates=_rate_rows(job),
            bus_bytes_per_second=self._bus.bytes_per_second if self._bus else None,
            bus_is_lower_bound=bool(self._bus and self._bus.is_lower_bound),
            collective_bytes=_collective_bytes(job),
        )

    def _gpus(self, job: Job) -> Iterator[tuple[str, GpuReading, int | None]]:
        users = {(record.agent, record.report.gpu): record.rank for record in job.rank_records}
        return ((node.node, gpu, users.get((node.agent, gpu.index))) for node in self._nodes for gpu in node.gpus)


def _fullest(sizes: list[tuple[int | None, int | None]]) -> tuple[int, int]:
    """Return the pair of used and total bytes with the highest share in use, or zeros."""
    known = [(used, total) for used, total in sizes if used and total]
    return max(known, key=lambda pair: pair[0] / pair[1], default=(0, 0))


def _collective_bytes(job: Job) -> dict[str, float]:
    totals = map(sum, zip_longest(*(record.collective_bytes for record in job.rank_records), fillvalue=0))
    return {name: total / len(job.rank_records) for name, total in zip(COLLECTIVES, totals, strict=False) if total}


def _aligned_rates(job: Job) -> tuple[tuple[float, ...], ...]:
    """Each rank's learning rates at one and the same step. Under a schedule, their newest rates would differ."""
    return job.window.rates[-1][1] if job.window.rates else ()


def _rate_rows(job: Job) -> tuple[RateRow, ...]:
    groups: dict[tuple[str, int], dict[float, list[int]]] = {}
    for rank, rates in enumerate(_aligned_rates(job)):
        labels = job.ranks[rank].info.rate_labels if rank in job.ranks else ()
        for label, rate in zip(labels[:LISTED_GROUPS], rates, strict=False):
            if math.isfinite(rate):
                groups.setdefault(label, {}).setdefault(rate, []).append(rank)
    return tuple(
        RateRow(*label, rate, name_ranks(ranks))
        for label, values in list(groups.items())[:LISTED_GROUPS]
        for rate, ranks in sorted(values.items(), key=lambda item: -len(item[1]))[:LISTED_VALUES]
    )


def _gpu_row(node: str, gpu: GpuReading, rank: int | None) -> GpuRow:
    return GpuRow(
        node=node,
        index=gpu.index,
        name=gpu.name,
        rank=rank,
        utilization_ratio=gpu.utilization_ratio,
        memory_used_bytes=gpu.memory_used_bytes,
        memory_total_bytes=gpu.memory_total_bytes,
        power_watts=gpu.power_watts,
        temperature_celsius=gpu.temperature_celsius,
        sm_clock_hertz=gpu.sm_clock_hertz,
        slowed_by=gpu.slowed_by,
    )
