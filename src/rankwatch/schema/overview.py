"""The data that the page and `top` show. Any release may change it, except `Gauges`, which run folders save."""

from dataclasses import dataclass, field
from enum import Enum

from rankwatch.schema.advice import AdviceReport
from rankwatch.schema.finding import Finding, Severity
from rankwatch.schema.history import RunSummary
from rankwatch.schema.measurements import FORMAT_1_PHASES
from rankwatch.schema.phases import Phase
from rankwatch.schema.profile import ProfileProgress
from rankwatch.schema.rank import RankState
from rankwatch.schema.status import Status

OVERVIEW_ROUTE = "/page/overview"
RANK_ROUTE = "/page/rank"
TOKEN_ROUTE = "/page/token"


class Span(str, Enum):
    RUN = "run"
    RECENT = "recent"


@dataclass(frozen=True)
class Series:
    """A chart's lines, as means over equal intervals of time. A value is None where nothing was measured."""

    start: float = 0.0  # A Unix time.
    width_seconds: float = 1.0
    lines: dict[str, list[float | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class HeatMap:
    """How far ranks are behind their peers, by band of ranks and interval of time.

    A cell shows its band's worst rank.
    """

    ranks_per_band: int
    percent: list[list[int]]  # How far behind, in percent of a step, or -1 if unknown.
    rank: list[list[int]]


@dataclass(frozen=True, kw_only=True)
class GpuRow:
    node: str
    index: int
    name: str | None = None
    rank: int | None = None
    utilization_ratio: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    sm_clock_hertz: float | None = None
    slowed_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class RateRow:
    optimizer: str
    group: int
    value: float
    ranks: str  # The ranks that use this value, as text.


@dataclass(frozen=True, kw_only=True)
class Gauges:
    """Memory, GPU readings and learning rates, as last read while the job ran. The step log has none of these."""

    history: dict[Span, Series] = field(default_factory=dict)
    rank_bytes: dict[int, int] = field(default_factory=dict)  # Each trainer with its workers.
    peak_rank_bytes: int | None = None
    peak_gpu_bytes: int | None = None
    node_limit_bytes: int | None = None  # The memory limit of the fullest node.
    gpu_limit_bytes: int | None = None  # The memory size of the fullest GPU.
    gpus: tuple[GpuRow, ...] = ()
    no_gpus: str | None = None
    rates: tuple[RateRow, ...] = ()
    bus_bytes_per_second: float | None = None
    bus_is_lower_bound: bool = False
    collective_bytes: dict[str, float] = field(default_factory=dict)  # By collective, for the mean rank.


@dataclass(frozen=True, kw_only=True)
class RankRow:
    rank: int
    node: str
    pid: int
    state: RankState
    phase: Phase
    doing: str  # The state and the phase in a word or two. Once the job has ended, what the rank last did.
    device: str | None
    steps: int
    step_seconds: float | None
    phases: tuple[float, ...] | None  # Seconds, in the order of `Overview.phase_names`.
    behind_ratio: float | None  # How much its own work exceeds its peers' median, as a share of a step.
    samples_per_second: float | None
    memory_bytes: int | None
    blamed: Severity | None


@dataclass(frozen=True)
class Verdict:
    text: str
    tone: str  # A severity, "good" or "plain".


@dataclass(frozen=True)
class End:
    """How the job ended, or that it was last seen running."""

    text: str  # The words that follow "The job".
    tone: str
    at: float  # A Unix time.
    is_known: bool  # False if the job was last seen running.


@dataclass(frozen=True)
class AdviceText:
    """The sentences above the advice, so that the page words them as the terminal does."""

    headline: str
    basis: str


@dataclass(frozen=True)
class FigureCharts:
    """The loss, the gradient norm and logged values, named as in `SavedFigures`."""

    # A point is its Unix time, its step, and the mean, lowest and highest value of the ranks.
    curves: dict[str, dict[Span, list[tuple[float, ...]]]]
    by_rank: dict[str, dict[int, float | None]]  # The latest loss and gradient norm.
    left_out: int  # Logged values that have no chart.


@dataclass(frozen=True, kw_only=True)
class Overview:
    verdict: Verdict
    end: End | None = None  # None while the job is followed live.
    status: Status  # Its `ranks` are left empty.
    ended: bool
    step_seconds: float | None
    paused_seconds: float | None  # Since the last step, if that is unusually long ago.
    findings: tuple[Finding, ...]  # Open ones first, and then by severity.
    ranks: tuple[RankRow, ...]  # Worst first.
    phase_names: tuple[str, ...] = FORMAT_1_PHASES  # A hub of the first release sends none.
    pace: dict[Span, Series]
    heat: dict[Span, HeatMap]
    gauges: Gauges
    figures: FigureCharts | None = None
    profile: ProfileProgress = field(default_factory=ProfileProgress)
    advice: AdviceReport | None = None  # None if advice has failed, or the hub's release gives none.
    advice_text: AdviceText | None = None
    history: RunSummary | None = None  # Only if the run has several attempts.
