"""What an agent sends to the hub, and the reply. Times are sent as ages, so nodes' clocks need not agree."""

from msgspec import field

from rankwatch.base.frames import Frame
from rankwatch.schema.checks import Topic
from rankwatch.schema.curves import NodePoint
from rankwatch.schema.descriptors import OpenFiles
from rankwatch.schema.ending import Ending, ReceivedSignal
from rankwatch.schema.hardware import RankMemory
from rankwatch.schema.message import Message
from rankwatch.schema.network import NetworkReading
from rankwatch.schema.phases import Phase
from rankwatch.schema.profile import Capture
from rankwatch.schema.rank import AllocatorMemory, RankInfo, RankState
from rankwatch.schema.requests import AnyAnswer, AnyRequest
from rankwatch.schema.script_facts import NodeSamples
from rankwatch.schema.script_metrics import RankMetrics

REPORT_ROUTE = "/agent/v1/report"
MAX_REPORT_BYTES = 16 * 1024 * 1024  # A full backlog of 16 ranks with 128 rates each is about half of this.
REPORT_SECONDS, MAX_REPORT_SECONDS = 0.5, 2.0  # Any later, and a straggler would take over 10 s to be named.
CALM_SECONDS = 1.0  # Time between reports, and between ticks, while all is well. Waking up is most of their cost.
# The longest gap between the reports of a steady job on one node. A kill of all its processes loses this much.
MAX_GAP_SECONDS = 30.0
REPORTED_RANKS_PER_SECOND = 4096  # Reports are spaced to this rate, a fifth of a core, up to MAX_REPORT_SECONDS.
LAST_REPORT_SECONDS = 10.0  # How long an ended node's agent waits to print the summary.
NODE_LOST_SECONDS = 15.0  # Seven reports or more, and longer than a restart of the agent or the hub takes.


class StepRecord(Message, frozen=True):
    totals: tuple[float, ...]  # In the order of `slot.Column`.
    rates: tuple[float, ...] = ()


class Check(Message, frozen=True):
    topic: Topic
    step: int
    group: int  # A hash of the ranks whose values should be compared, or 0 if they are unknown.
    key: int
    values: tuple[float, float, float, float, float] = (0.0, 0.0, 0.0, 0.0, 0.0)
    name: str = ""


class Nonfinite(Message, frozen=True):
    """A rank's loss has been NaN or infinite in every step since this one."""

    step: int
    lasts: bool  # It has lasted too long to be a harmless overflow.
    scaled: bool  # A loss scaler is at work.


class Pinned(Message, frozen=True):
    """Children of a rank that wait for a CPU, and whose affinity keeps them off the node's other cores."""

    workers: int
    cores: tuple[int, ...]


class Usage(Message, frozen=True):
    """The CPU and memory of a rank's own process, or of all its children together."""

    cpu_seconds: float
    memory_bytes: int
    starved_ratio: float | None = None  # The share of recent time spent waiting for a CPU.
    pinned: Pinned | None = None


class RankReport(Message, frozen=True, kw_only=True):
    rank: int
    pid: int
    started_ticks: int = 0  # When the process began, which tells it from an earlier one with the same pid.
    info: RankInfo | None = None  # Only when it changed, or the hub asked.
    state: RankState = RankState.RUNNING
    alive: bool = True
    phase: Phase = Phase.OTHER
    waiting_in: str | None = None
    leaving: bool = False  # The script has ended, and only the process is left.
    ending: Ending | None = None
    steps: int = 0
    step_age_seconds: float = 0.0
    mark_age_seconds: float = 0.0
    process_age_seconds: float = 0.0
    sequences: tuple[int, ...] = ()  # Collectives enqueued in each of `info.groups`.
    section_seconds: tuple[float, ...] = ()
    collective_bytes: tuple[int, ...] = ()  # In the order of `COLLECTIVES`. Empty until there are any.
    records: tuple[StepRecord, ...] = ()  # Undelivered records. All ranks pick the same steps to send.
    newest: StepRecord | None = None  # The latest totals, unless they are the last of `records`.
    checks: tuple[Check, ...] = ()  # Undelivered results of checks.
    nonfinite: Nonfinite | None = None
    # The latest of each, named as in `SavedFigures`. JSON has no NaN, so a restarted hub reads one as None.
    figures: dict[str, float | None] | None = None
    allocator: AllocatorMemory | None = None
    trainer: Usage | None = None
    workers: Usage | None = None
    memory: RankMemory | None = None
    open_files: OpenFiles | None = None  # Only while they grow.
    gpu: int | None = None  # NVML's index.
    where: Frame | None = None  # The user's line, once the rank has been quiet for a while.
    working: str | None = None  # The evidence that a quiet rank is still working, if any.


class GpuReading(Message, frozen=True, kw_only=True):
    """A field that the card or the driver doesn't offer is None."""

    index: int
    uuid: str
    name: str | None = None
    utilization_ratio: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    sm_clock_hertz: float | None = None
    slowed_by: tuple[str, ...] = ()  # Why the clock is held down, leaving out idleness and the routine power cap.
    slowed_seconds: float = 0.0  # How long the clock has been held down, on and off.
    clock_events: tuple[str, ...] | None = None  # All that are active now.
    max_sm_clock_hertz: float | None = None
    memory_driver_bytes: int = 0  # What the driver reserves, where that isn't counted as used.
    power_limit_watts: float | None = None
    energy_joules: float | None = None
    ecc_errors: tuple[tuple[str, int], ...] = ()  # By type, since the driver was loaded.
    new_uncorrected_errors: int = 0  # Since the agent started.
    remapped_rows: tuple[tuple[str, int], ...] = ()  # By cause.
    xids: tuple[tuple[int, int], ...] = ()  # Each code and its count, since the agent started.
    pcie_generation: int | None = None
    pcie_width: int | None = None
    pcie_replays: int | None = None
    nvlink_sent_bytes: int | None = None
    nvlink_received_bytes: int | None = None
    sm_active_ratio: float | None = None
    tensor_active_ratio: float | None = None
    pids: tuple[int, ...] = ()  # Processes with a context on the GPU. In a container, they may be the host's pids.
    driver: str | None = None
    mig: bool = False
    lost: bool = False
    recovery_action: str | None = None  # One of `RECOVERY_ACTIONS`.
    silent_seconds: int = 0  # How long NVML hasn't answered. It is 0 until that is abnormal.


class Link(Message, frozen=True, kw_only=True):
    """A network interface, or a port of an InfiniBand adapter."""

    name: str
    sent_bytes: int | None = None
    received_bytes: int | None = None
    errors: int | None = None
    speed_bytes_per_second: float | None = None
    bytes_per_second: float | None = None  # The recent rate, in the busier direction.
    recent_errors: int = 0  # In the last minute.


class NodeMemory(Message, frozen=True):
    available_bytes: int
    limit_bytes: int
    shm_available_bytes: int | None = None
    shm_limit_bytes: int | None = None
    kills_all: bool = False  # Running out kills every process of the cgroup, the agent too. Kubernetes sets that.


class NodeReport(Message, frozen=True, kw_only=True):
    node: str
    agent: str  # Tells apart two launchers with one host name. A restarted agent keeps it.
    ranks: tuple[RankReport, ...] = ()
    gpus: tuple[GpuReading, ...] = ()
    no_gpus: str | None = None  # Why there are no GPU readings.
    memory: NodeMemory | None = None
    links: tuple[Link, ...] = ()
    network: NetworkReading | None = None  # Only if its ranks have TCP connections to other nodes.
    omits_hardware: bool = False  # The report omits GPUs, links and `network`, and the hub keeps their last readings.
    answers: tuple[AnyAnswer, ...] = ()  # Each is sent until a reply no longer has its request.
    captures: tuple[Capture, ...] = ()
    samples: NodeSamples | None = None  # For advice. Only when they have changed, or the hub may lack them.
    points: tuple[NodePoint, ...] = ()  # Undelivered values of the ranks' figures.
    script_metrics: tuple[RankMetrics, ...] = ()  # Only of the ranks whose metrics have changed.
    is_tracked: bool = False  # A rank has a run of W&B or MLflow, so the reply should have `tracker_update`.
    is_steady: bool = False  # The agent has seen no change lately, and the hub can wake it. So it asks for a gap.
    has_console: bool = False  # This agent prints the hub's lines.
    ended: bool = False  # No rank is left, and none will be restarted.
    ends_job: bool = False  # With rank 0 here, this node's end is the job's: it isn't elastic, or the hub is here.
    launcher_ending: Ending | None = None
    stop_signal: ReceivedSignal | None = None  # The last one that the agent itself received.
    log: tuple[str, ...] = ()  # Lines of the agent's log. The same ones are sent until a report is answered.


class HubFacts(Message, frozen=True, kw_only=True):
    """What an agent needs if it loses the hub, to detect a hang itself or to start a new hub."""

    node: str
    run: str
    run_folder: str | None
    hang_timeout_seconds: float = field(name="patience_seconds")


class Reply(Message, frozen=True, kw_only=True):
    needs_info: bool = False  # The hub lacks a rank's `info`, so the agent must send it again.
    resend_after_step: int = 0  # With `needs_info`: a restarted hub lacks the records of later steps.
    report_seconds: float = REPORT_SECONDS  # Until the next report, unless the agent has news.
    gap_seconds: float = 0.0  # If set, the agent may go this long without a report, while its node stays steady.
    hardware_seconds: float = 0.0  # Until the next report that includes GPUs and links.
    hub: HubFacts | None = None
    requests: tuple[AnyRequest, ...] = ()  # All that this agent has yet to answer.
    tracker_update: bytes = b""  # For the agent to leave in the node's folder. Empty unless it is new.
    concluded: bool = False  # The summary has been printed, and the run folder is complete.


def report_seconds(world_size: int, *, calm: bool) -> float:
    """The time between an agent's reports. It is longer while all is well, and in a larger job."""
    least = CALM_SECONDS if calm else REPORT_SECONDS
    return min(max(world_size / REPORTED_RANKS_PER_SECOND, least), MAX_REPORT_SECONDS)
