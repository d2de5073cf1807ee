"""What a `torch.profiler` trace says of one rank's GPU."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Trace:
    """Each sequence of spans holds a start, an end, a start and so on, in microseconds on that rank's clock."""

    file: str
    rank: int | None
    world_size: int | None
    communication: Sequence[float]  # NCCL's kernels.
    # For each of those: its process group and operation, or None for a send or a receive between two ranks.
    collectives: Sequence[tuple[str, str] | None]
    computation: Sequence[float]  # All other kernels.
    copies: Sequence[float]
    host_syncs: Sequence[float]  # The host waiting for the GPU.
    fetches: Sequence[float]  # The host waiting for a `DataLoader`.
    steps: Sequence[float]
    is_whole: bool = True


@dataclass(frozen=True, kw_only=True)
class RankTimes:
    """One rank's figures over all its traces. None means that the traces don't show it."""

    rank: int
    communication_seconds: float | None  # In which an NCCL kernel runs.
    overlap_ratio: float | None  # The share of that time in which another kernel runs too.
    waiting_seconds: float | None  # The part of it that is spent waiting for the last rank to arrive.
    transfer_seconds: float | None  # The rest.
    compute_seconds: float | None  # In which another kernel runs.
    idle_seconds: float | None  # In which no kernel or copy runs.
    seconds: float | None  # From the GPU's first work to its last.
    steps: int
