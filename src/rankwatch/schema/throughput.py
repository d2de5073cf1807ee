"""The job's throughput over the whole run, without warm-up and profiled steps. What is unknown is None."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Rate:
    """Samples or tokens in a second, over all ranks."""

    total: float  # Including the time of evaluation and checkpoints.
    training: float
    training_per_device: float
    p5: float  # Percentiles of the training steps' own rates.
    median: float
    p95: float


@dataclass(frozen=True, kw_only=True)
class Throughput:
    steps: int  # The number of steps that these figures cover.
    seconds: float  # The wall time of those steps.
    devices: int  # GPUs, or ranks where there are none.
    on_gpus: bool = False
    samples_per_second: Rate | None = None
    tokens_per_second: Rate | None = None
    mfu_ratio: float | None = None  # Model FLOPs utilization, without evaluation and checkpoints.
    peak_flops: float | None = None  # One device's peak FLOPs per second.
