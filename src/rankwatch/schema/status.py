"""The status object: what `/api/v1/status` returns and a run folder keeps. What is unknown is None."""

import math
from dataclasses import dataclass, field
from enum import Enum

from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.throughput import Throughput

ADVICE_ROUTE = "/api/v1/advice"


class JobPhase(str, Enum):
    STARTING = "starting"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"


class Outcome(str, Enum):
    FINISHED = "finished"
    FAILED = "failed"  # A rank crashed, or a node was lost.
    HUNG = "hung"  # A hang was open when the job was stopped, killed or timed out.
    CANCELLED = "cancelled"  # Stopped or killed from outside, by a scheduler or a person.


@dataclass(frozen=True, kw_only=True)
class JobEnding:
    """How and when the job ended."""

    outcome: Outcome
    signal: str | None = None  # The signal that ended the job, such as "SIGTERM", if it is known.
    at: float  # Unix time.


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
    # Keyed by the rate's field name. See `views.status.counted_ratio`.
    counted_ratios: dict[str, float] = field(default_factory=dict)
    rank_seconds: dict[str, float] = field(default_factory=dict)  # Keyed by `Use`.
    ranks: tuple[RankStatus, ...] = ()
    ending: JobEnding | None = None  # None while the job runs, and if the hub was killed before it saw the end.
    # The time since the last step during a hang or other pause, and otherwise 0. The rates and `rank_seconds`
    # include it. It is None in a run folder of a release that didn't count it.
    paused_seconds: float | None = None

    @property
    def mean_step_seconds(self) -> float | None:
        """The mean over the ranks that have a step time."""
        times = [rank.step_seconds for rank in self.ranks if rank.step_seconds]
        return math.fsum(times) / len(times) if times else None
