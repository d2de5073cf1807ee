"""The status object: what `/api/v1/status` returns and a run folder keeps. What is unknown is None."""

from dataclasses import dataclass, field
from enum import Enum

from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.throughput import Throughput


class JobPhase(str, Enum):
    STARTING = "starting"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"


class Use(str, Enum):
    """What the ranks' time went to."""

    USEFUL = "useful"
    STARTUP = "startup"
    DATA = "data"
    STRAGGLERS = "stragglers"
    COMMUNICATION = "communication"
    PAUSES = "pauses"
    RESTARTS = "restarts"


@dataclass(frozen=True)
class LearningRate:
    optimizer: str
    group: int
    value: float


@dataclass(frozen=True, kw_only=True)
class RankStatus:
    rank: int
    node: str
    pid: int
    state: RankState
    phase: Phase
    device: str | None
    gpu: int | None
    steps: int
    samples: int | None
    tokens: int | None
    step_seconds: float | None
    phase_seconds: dict[str, float | None]
    samples_per_second: float | None
    tokens_per_second: float | None
    learning_rates: tuple[LearningRate, ...]
    memory_bytes: int | None
    role: str = ""


@dataclass(frozen=True, kw_only=True)
class Status:
    run: str
    state: JobPhase
    started_at: float
    updated_at: float
    world_size: int = 0
    steps: int = 0
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    throughput: Throughput | None = None
    counted_ratios: dict[str, float] = field(default_factory=dict)  # By rate. See `views.status.counted_ratio`.
    rank_seconds: dict[str, float] = field(default_factory=dict)  # By `Use`.
    ranks: tuple[RankStatus, ...] = ()
