"""What is written for TensorBoard, by tag."""

import re
from collections.abc import Iterable, Sequence
from statistics import fmean

from rankwatch.schema.finding import Finding, Severity, State
from rankwatch.schema.phases import STEP_PHASES
from rankwatch.schema.status import Status
from rankwatch.state.job import Job
from rankwatch.views.console import finding_block

MAX_RATES = 16  # Each is a chart.


def scalars(job: Job, status: Status, findings: Sequence[Finding]) -> dict[str, float]:
    ranks, whole = status.ranks, status.throughput
    found = {
        "throughput/samples_per_second": status.samples_per_second,
        "throughput/tokens_per_second": status.tokens_per_second,
        "throughput/step_seconds": _mean(rank.step_seconds for rank in ranks),
    }
    if whole is not None:
        found["throughput/mfu_ratio"] = whole.mfu_ratio
        for unit, rate in (("samples", whole.samples_per_second), ("tokens", whole.tokens_per_second)):
            found[f"throughput/total_{unit}_per_second"] = rate.total if rate else None
            found[f"throughput/training_{unit}_per_second"] = rate.training if rate else None
    for phase in STEP_PHASES:
        found[f"phase_seconds/{phase.value}"] = _mean(rank.phase_seconds[phase.value] for rank in ranks)
    for group in ranks[0].learning_rates[:MAX_RATES] if ranks else ():
        found[f"learning_rate/{group.optimizer}/{group.group}"] = group.value
    reports = [record.report for record in job.rank_records]
    memory = {
        "trainer": [report.trainer.memory_bytes for report in reports if report.trainer],
        "workers": [report.workers.memory_bytes for report in reports if report.workers],
        "cuda_allocated": [report.allocator.allocated_bytes for report in reports if report.allocator],
        "cuda_peak": [report.allocator.peak_bytes for report in reports if report.allocator],
    }
    found |= {f"memory/{name}_bytes": max(values, default=None) for name, values in memory.items()}
    for severity in Severity:
        found[f"findings/open_{severity.value}"] = sum(
            f.state is State.OPEN and f.severity is severity for f in findings
        )
    return {tag: value for tag, value in found.items() if value is not None}


def text(finding: Finding) -> str:
    """TensorBoard renders Markdown, in which an indented block stays as it is."""
    return re.sub(r"(?m)^", "    ", finding_block(finding, None))


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
