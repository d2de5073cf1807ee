"""A per-layer profile: what the hub asks of the ranks, and what each of them hands back."""

from dataclasses import dataclass
from enum import Enum

from rankwatch.base.records import Record

PROFILE_ROUTE = "/api/v1/profile"
TRACE_ROUTE = f"{PROFILE_ROUTE}/trace"
ORDER_FILE = "profile-order.json"  # It is in the node's folder, like the captures.
CAPTURE_SUFFIX = ".capture"
JOB_ENDED = "the job ended"  # Ends a capture's note if the job's end stopped the recording.

SKIPPED_STEPS = 5  # The first steps aren't profiled, since allocators, autotuners and DDP's buckets are still settling.
DEFAULT_STEPS, MAX_STEPS = 5, 100  # A few steps even out noise. The limit bounds the profiler's memory in a rank.
# One step warms the profiler up, one reads its events, and a pipeline's other stages feel that a step later.
WARM_UP_STEPS, SETTLING_STEPS = 1, 2
MIN_EVERY = 5  # The least `profile_every`: the shortest window, plus one step that isn't slowed.
DEFAULT_RANKS, MAX_PROFILED_RANKS = 16, 64  # Each rank's table is up to 2 MB on the hub.
TRACE_EVENTS, MAX_RANK_TRACE_EVENTS = 400_000, 50_000  # About 50 MB of JSON in all, and 1 MB in a report.


class RowKind(str, Enum):
    MODULE = "module"
    COMPILED = "compiled"  # A compiled function. A compiled module is a module.
    SECTION = "section"
    WAIT = "wait"
    OTHER = "other"


class ProfileOrder(Record, kw_only=True):
    id: int  # 0 for a window of `profile_every`.
    after_step: int  # The same for all ranks, so that their traces show the same steps.
    steps: int
    ranks: tuple[int, ...]


# `Cost` and `Layer` are dataclasses and not `Record`s, since a profile's table makes thousands of them.
@dataclass(frozen=True)
class Cost:
    cpu_seconds: float = 0.0
    cuda_seconds: float = 0.0
    cpu_bytes: int = 0  # Allocated less freed.
    cuda_bytes: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.cpu_seconds + other.cpu_seconds,
            self.cuda_seconds + other.cuda_seconds,
            self.cpu_bytes + other.cpu_bytes,
            self.cuda_bytes + other.cuda_bytes,
        )


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The cost of one module's forward or backward pass, or of a section, summed over the profiled steps."""

    name: str
    folded: str  # The name that it shares with repeats of the same block, under which they are summed.
    kind: RowKind = RowKind.MODULE
    backward: bool = False
    depth: int = 0
    calls: int = 0
    total: Cost = Cost()
    own: Cost = Cost()  # Without the rows inside it.


class Capture(Record, kw_only=True):
    """One rank's profile. If the rank couldn't profile, it has no layers and a note says why."""

    order: ProfileOrder
    rank: int
    first_step: int = 0
    steps: int = 0
    on_gpu: bool = False
    layers: tuple[Layer, ...] = ()  # A layer comes before those that ran inside it.
    notes: tuple[str, ...] = ()
    trace: bytes = b""  # Events of the Chrome trace format, joined by commas and deflated.


class Difference(Record, kw_only=True):
    """The layer in which a rank takes longer than its peers."""

    rank: int
    name: str | None  # None if no layer has half of the excess.
    backward: bool = False
    seconds: float  # For one step.
    peer_seconds: float
    on_gpu: bool = False


class SavedProfile(Record, kw_only=True):
    id: int = 0
    captures: tuple[Capture, ...] = ()  # Without their traces.
    differences: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()
    trace: str | None = None  # The merged trace's file, in the run folder.
    cut_off: bool = False  # The job ended, restarted or hung before every rank had recorded all of its steps.


class ProfileProgress(Record, kw_only=True):
    """The state of profile requests. Every viewer of the page gets it, so no browser has to remember a request."""

    asked_id: int | None = None  # The id of the last request.
    waiting: str | None = None  # What that request waits for, while it is pending.
    problem: str | None = None  # Why the profile on show is not that request's answer.
    shown_id: int | None = None  # The id of the newest profile that is worth showing.


def spread_ranks(world_size: int) -> tuple[int, ...]:
    """The ranks to profile by default: all of a small job, or evenly spaced ones, which cover a pipeline's stages."""
    count = min(world_size, DEFAULT_RANKS)
    return tuple(index * world_size // count for index in range(count))
