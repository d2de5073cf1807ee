"""Declares each metric of a live job once: its name, type, labels, meaning and source.

Those that cover all launches of a run are in `run_metrics.py`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, Literal, TypeVar

from rankwatch.schema.advice import AdviceReport
from rankwatch.schema.collectives import COLLECTIVES
from rankwatch.schema.figures import GRADIENT_NORM, LOSS, VALUE_PREFIX
from rankwatch.schema.hardware import CLOCK_EVENTS
from rankwatch.schema.measurements import MEASUREMENTS, Measurement
from rankwatch.schema.phases import STEP_PHASES
from rankwatch.schema.report import GpuReading, Link, NodeMemory, Usage
from rankwatch.schema.slot import RECORD_NAMES, Column
from rankwatch.schema.status import JobPhase
from rankwatch.state.bandwidth import bus_bandwidth
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord

T = TypeVar("T")
# Pairs of extra label values and a value. A value of None gives no series.
Samples = Iterable[tuple[tuple[str, ...], float | None]]
_PHASES = tuple((phase.value,) for phase in STEP_PHASES)


@dataclass(frozen=True)
class Metric(Generic[T]):
    name: str  # Without the prefix `rankwatch_`. A counter's name ends in `_total`.
    meaning: str
    read: Callable[[T], Any]  # Returns `Samples` if the metric has labels, and otherwise the value or None.
    labels: tuple[str, ...] = ()
    # How the values of a node's ranks or GPUs are combined into one series.
    combine: Literal["mean", "sum", "max"] = "mean"


def _states(phase: JobPhase) -> Samples:
    return [((state.value,), state is phase) for state in JobPhase]


def _by_role(record: RankRecord, read: Callable[[Usage], float]) -> Samples:
    usages = {"trainer": record.report.trainer, "workers": record.report.workers}
    return [((role,), read(usage)) for role, usage in usages.items() if usage]


def _phases(record: RankRecord) -> Samples:
    totals = record.totals.tolist()
    return zip(_PHASES, totals[Column.PHASES :], strict=False) if totals[Column.TIMED_STEPS] else []


def _counter(measurement: Measurement, meaning: str) -> Metric[RankRecord]:
    index, if_zero = RECORD_NAMES.index(measurement.name), None if measurement.zero_is_unknown else 0.0
    return Metric(f"{measurement.name}_total", meaning, lambda record: record.total(index) or if_zero, combine="sum")


def _rates(record: RankRecord) -> Samples:
    return [((optimizer, str(group)), rate) for (optimizer, group), rate in record.labelled_rates()]


def _figure(name: str) -> Callable[[RankRecord], float | None]:
    return lambda record: figures.get(name) if (figures := record.report.figures) else None


def _values(record: RankRecord) -> Samples:
    figures = (record.report.figures or {}).items()
    return [((name.removeprefix(VALUE_PREFIX),), value) for name, value in figures if name.startswith(VALUE_PREFIX)]


def _collectives(record: RankRecord) -> Samples:
    return [((name,), size) for name, size in zip(COLLECTIVES, record.collective_bytes, strict=False) if size]


def _bus(job: Job) -> Samples:
    bus = bus_bandwidth(job)
    return [(("lower_bound" if bus.is_lower_bound else "measured",), bus.bytes_per_second)] if bus else []


def _allocator(record: RankRecord) -> Samples:
    if (memory := record.report.allocator) is None:
        return []
    return [
        (("allocated",), memory.allocated_bytes),
        (("reserved",), memory.reserved_bytes),
        (("peak",), memory.peak_bytes),
    ]


def _clock_events(gpu: GpuReading) -> Samples:
    active = gpu.clock_events
    return [] if active is None else _all_events(active)


@lru_cache(maxsize=256)
def _all_events(active: tuple[str, ...]) -> Samples:
    return [((reason,), reason in active) for reason in CLOCK_EVENTS.values()]


def _labelled(counts: Iterable[tuple[object, int]]) -> Samples:
    return [((str(label),), count) for label, count in counts]


JOB_METRICS: tuple[Metric[Job], ...] = (
    Metric("ranks_expected", "The job's world size.", lambda job: job.world_size),
    Metric(
        "ranks_reporting",
        "Ranks that are alive, and whose agent has reported in the last 5 seconds.",
        lambda job: sum(record.report.alive and record.is_fresh(job.now) for record in job.rank_records),
    ),
    Metric(
        "job_state",
        "1 for the state that the job is in, of `starting`, `running`, `finished` and `failed`, and 0 for the others.",
        lambda job: _states(job.phase) if job.world_size else [],
        ("state",),
    ),
    Metric(
        "job_samples_total",
        "Samples trained on, each counted once however many ranks share it.",
        lambda job: job.totals.samples or None,
    ),
    Metric("job_tokens_total", "Tokens trained on, counted like samples.", lambda job: job.totals.tokens or None),
    Metric(
        "job_rank_seconds_total",
        "All ranks' time, split into useful work and what it was lost to.",
        lambda job: [((use,), seconds) for use, seconds in job.totals.rank_seconds.items()],
        ("use",),
    ),
    Metric(
        "bus_bandwidth_bytes_per_second",
        "The collectives' bus bandwidth, as in nccl-tests. `basis` is `lower_bound` if they overlap with compute, "
        "and otherwise `measured`.",
        _bus,
        ("basis",),
    ),
)

ADVICE_METRICS: tuple[Metric[AdviceReport], ...] = (
    Metric(
        "possible_speedup_ratio",
        "Predicted throughput with all advice applied, over the throughput now. 1 if there is nothing to gain.",
        lambda report: report.combined_speedup_ratio,
    ),
    Metric(
        "advice_speedup_ratio",
        "The same for one piece of advice, while it is given.",
        lambda report: [((entry.kind,), entry.speedup_ratio) for entry in report.advice],
        ("kind",),
        "max",
    ),
)

RANK_METRICS: tuple[Metric[RankRecord], ...] = (
    Metric("steps_total", "Steps that the rank has completed.", lambda record: record.total(Column.STEP)),
    *(_counter(each, each.metric) for each in MEASUREMENTS if each.metric),
    Metric(
        "progress_age_seconds",
        "Time since the rank ended a step, as of its agent's last report.",
        lambda record: record.report.step_age_seconds if record.report.alive else None,
        combine="max",
    ),
    Metric("phase_seconds_total", "Time in each phase of a step.", _phases, ("phase",)),
    Metric(
        "section_seconds_total",
        "Time in each named section.",
        lambda record: zip(((name,) for name in record.info.sections), record.report.section_seconds, strict=False),
        ("section",),
    ),
    Metric(
        "collective_bytes_total",
        "The size of the rank's collectives, each by its whole buffer, as in nccl-tests.",
        _collectives,
        ("collective",),
        "sum",
    ),
    Metric(
        "learning_rate",
        "The rate that a parameter group used in its last step.",
        _rates,
        ("optimizer", "group"),
    ),
    Metric("loss", "The rank's loss in a recent step, without a loss scale.", _figure(LOSS)),
    Metric("gradient_norm", "The gradient norm that the script computed, before clipping.", _figure(GRADIENT_NORM)),
    Metric("value", "The last value that the script passed to `rankwatch.log()`.", _values, ("name",)),
    Metric(
        "process_memory_bytes",
        "Resident memory of the rank's process, and what its child processes add to that.",
        lambda record: _by_role(record, lambda usage: usage.memory_bytes),
        ("role",),
        "sum",
    ),
    Metric(
        "process_cpu_seconds_total",
        "CPU time of the rank's process, and of its child processes.",
        lambda record: _by_role(record, lambda usage: usage.cpu_seconds),
        ("role",),
        "sum",
    ),
    Metric("cuda_memory_bytes", "What torch's CUDA allocator holds, and its peak.", _allocator, ("state",), "max"),
)

NODE_METRICS: tuple[Metric[NodeMemory], ...] = (
    Metric(
        "node_memory_available_bytes",
        "Memory left under the cgroup's limit, or on the node.",
        lambda memory: memory.available_bytes,
    ),
    Metric(
        "node_memory_limit_bytes",
        "The cgroup's memory limit, or the node's memory.",
        lambda memory: memory.limit_bytes,
    ),
    Metric("node_shm_available_bytes", "Space left in /dev/shm.", lambda memory: memory.shm_available_bytes),
    Metric("node_shm_limit_bytes", "The size of /dev/shm.", lambda memory: memory.shm_limit_bytes),
)

GPU_METRICS: tuple[Metric[GpuReading], ...] = (
    Metric(
        "gpu_utilization_ratio",
        "Share of time that any kernel ran. Waiting in NCCL counts.",
        lambda gpu: gpu.utilization_ratio,
    ),
    Metric("gpu_memory_used_bytes", "GPU memory in use.", lambda gpu: gpu.memory_used_bytes, combine="max"),
    Metric("gpu_memory_limit_bytes", "GPU memory in all.", lambda gpu: gpu.memory_total_bytes, combine="max"),
    Metric("gpu_power_watts", "Power draw.", lambda gpu: gpu.power_watts),
    Metric("gpu_temperature_celsius", "Temperature.", lambda gpu: gpu.temperature_celsius, combine="max"),
    Metric("gpu_sm_clock_hertz", "Clock of the multiprocessors.", lambda gpu: gpu.sm_clock_hertz),
    Metric("gpu_sm_active_ratio", "Share of the multiprocessors that were busy.", lambda gpu: gpu.sm_active_ratio),
    Metric("gpu_tensor_active_ratio", "Share of time in tensor operations.", lambda gpu: gpu.tensor_active_ratio),
    Metric("gpu_power_limit_watts", "The enforced power limit.", lambda gpu: gpu.power_limit_watts),
    Metric(
        "gpu_energy_joules_total",
        "Energy used since the driver was loaded.",
        lambda gpu: gpu.energy_joules,
        combine="sum",
    ),
    Metric("gpu_clock_event_active", "1 while this reason holds the clock down.", _clock_events, ("reason",), "max"),
    Metric(
        "gpu_ecc_errors_total",
        "ECC errors since the driver was loaded.",
        lambda gpu: _labelled(gpu.ecc_errors),
        ("type",),
        "sum",
    ),
    Metric(
        "gpu_remapped_rows",
        "Memory rows replaced by spares.",
        lambda gpu: _labelled(gpu.remapped_rows),
        ("cause",),
        "sum",
    ),
    Metric("gpu_xid_errors_total", "Xids since the job began.", lambda gpu: _labelled(gpu.xids), ("xid",), "sum"),
    Metric(
        "gpu_pcie_link_generation",
        "The PCIe link's generation. It drops when idle.",
        lambda gpu: gpu.pcie_generation,
    ),
    Metric("gpu_pcie_link_width", "The PCIe link's lanes.", lambda gpu: gpu.pcie_width),
    Metric("gpu_pcie_replays_total", "PCIe packets sent again.", lambda gpu: gpu.pcie_replays, combine="sum"),
    Metric(
        "gpu_nvlink_sent_bytes_total",
        "Data sent over all of its NVLinks.",
        lambda gpu: gpu.nvlink_sent_bytes,
        combine="sum",
    ),
    Metric(
        "gpu_nvlink_received_bytes_total",
        "Data received over them.",
        lambda gpu: gpu.nvlink_received_bytes,
        combine="sum",
    ),
)

LINK_METRICS: tuple[Metric[Link], ...] = (
    Metric("link_sent_bytes_total", "Bytes that the link has sent.", lambda link: link.sent_bytes, combine="sum"),
    Metric(
        "link_received_bytes_total",
        "Bytes that it has received.",
        lambda link: link.received_bytes,
        combine="sum",
    ),
    Metric("link_errors_total", "Its errors, discards and losses of signal.", lambda link: link.errors, combine="sum"),
    Metric(
        "link_speed_bytes_per_second",
        "Its negotiated speed.",
        lambda link: link.speed_bytes_per_second,
        combine="sum",
    ),
)

# The name and meaning of the metrics that `metrics.py` builds itself: one histogram, and those of findings.
STEP_DURATION = ("step_duration_seconds", "The job's step time.")
FINDING_OPEN = ("finding_open", "1 while a finding is open, and 0 for five minutes after it resolves.")
FINDING_INFO = ("finding_info", "1, with the details of an open finding.")
FINDING_RATIO = ("finding_slowdown_ratio", "Step time over what it would be without an open finding's fault.")
FINDING_LABELS = ("kind", "severity", "node", "rank", "gpu")
