"""The figures that TensorBoard, W&B and MLflow get, and how often."""

from collections.abc import Iterable
from statistics import fmean

from rankwatch.hub.sinks.sink import Snapshot
from rankwatch.schema.finding import Severity, State
from rankwatch.schema.phases import STEP_PHASES
from rankwatch.schema.status import Status

# The time between points grows with the run, so that a short one has a curve and a month's file stays near 50 MB.
MIN_SECONDS, MAX_SECONDS, SHARE_OF_RUN = 1.0, 60.0, 0.002
MAX_RATES = 16  # Each parameter group's learning rate is a chart, and some optimizers have hundreds of groups.


def seconds_between_points(status: Status) -> float:
    return min(max(SHARE_OF_RUN * (status.updated_at - status.started_at), MIN_SECONDS), MAX_SECONDS)


def scalars_of(snapshot: Snapshot) -> dict[str, float]:
    """The known figures, by name."""
    status = snapshot.status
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
        found[f"phase_seconds/{phase.value}"] = _mean(rank.phase_seconds.get(phase.value) for rank in ranks)
    for group in ranks[0].learning_rates[:MAX_RATES] if ranks else ():
        found[f"learning_rate/{group.optimizer}/{group.group}"] = group.value
    found |= {f"memory/{use}_bytes": most for use, most in snapshot.memory_bytes.items()}
    found |= snapshot.figures
    opened = [finding.severity for finding in snapshot.findings if finding.state is State.OPEN]
    found |= {f"findings/open_{severity.value}": opened.count(severity) for severity in Severity}
    return {tag: value for tag, value in found.items() if value is not None}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
