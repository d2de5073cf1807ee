"""A per-layer profile: what the hub asks of the ranks, and what each of them hands back."""

from dataclasses import dataclass
from enum import Enum

PROFILE_ROUTE = "/api/v1/profile"
TRACE_ROUTE = f"{PROFILE_ROUTE}/trace"
ORDER_FILE = "profile-order.json"  # In the node's folder, as are the captures.
CAPTURE_SUFFIX = ".capture"
JOB_ENDED = "the job ended"  # The last words of a capture's note, if that is what stopped its window.

SKIPPED_STEPS = 5  # Allocators, autotuners and DDP's buckets settle in these.
DEFAULT_STEPS, MAX_STEPS = 5, 100
# One step warms the profiler up, one reads its events, and a pipeline's other stages feel that a step later.
WARM_UP_STEPS, SETTLING_STEPS = 1, 2
MIN_EVERY = 5  # The shortest window, and one step that is left alone.
DEFAULT_RANKS, MAX_PROFILED_RANKS = 16, 64  # Each rank's table is up to 2 MB on the hub.
TRACE_EVENTS, MAX_RANK_TRACE_EVENTS = 400_000, 50_000  # About 50 MB of JSON in all, and 1 MB in a report.


class RowKind(str, Enum):
    MODULE = "module"
    COMPILED = "compiled"  # A compiled function. A compiled module is a module.
    SECTION = "section"
    WAIT = "wait"
    OTHER = "other"


@dataclass(frozen=True, kw_only=True)
class ProfileOrder:
    id: int  # 0 for a window of `profile_every`.
    after_step: int  # The same for all ranks, so that their traces show the same steps.
    steps: int
    ranks: tuple[int, ...]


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
    """One pass of one module, or a section, over a whole window."""

    name: str
    folded: str  # The name that it shares with its repeats.
    kind: RowKind = RowKind.MODULE
    backward: bool = False
    depth: int = 0
    calls: int = 0
    total: Cost = Cost()
    own: Cost = Cost()  # Without the rows inside it.


@dataclass(frozen=True, kw_only=True)
class Capture:
    """One rank's window. It has no layers if the rank couldn't profile, and then the note says why."""

    order: ProfileOrder
    rank: int
    first_step: int = 0
    steps: int = 0
    on_gpu: bool = False
    layers: tuple[Layer, ...] = ()  # Each before those that ran inside it.
    notes: tuple[str, ...] = ()
    trace: bytes = b""  # Events of the Chrome trace format, joined by commas and deflated.


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Where a rank takes longer than its peers."""

    rank: int
    name: str | None  # None if no layer has half of the excess.
    backward: bool = False
    seconds: float  # For one step.
    peer_seconds: float
    on_gpu: bool = False


@dataclass(frozen=True, kw_only=True)
class SavedProfile:
    id: int = 0
    captures: tuple[Capture, ...] = ()  # Without their traces.
    differences: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()
    trace: str | None = None  # The merged trace's file, in the run folder.
    cut_off: bool = False  # The job ended, restarted or hung before every rank had recorded all of its steps.


@dataclass(frozen=True, kw_only=True)
class ProfileProgress:
    """What every viewer of the page is told, so that no browser has to remember a request."""

    asked_id: int | None = None  # Of the last request.
    waiting: str | None = None  # What that request waits for, while it is pending.
    problem: str | None = None  # Why its answer is not the profile on show.
    shown_id: int | None = None  # Of the newest profile that is worth showing.


def spread_ranks(world_size: int) -> tuple[int, ...]:
    """All of a small job, and evenly spaced ranks of a large one, which meets each stage of a pipeline."""
    count = min(world_size, DEFAULT_RANKS)
    return tuple(index * world_size // count for index in range(count))
