"""What `rankwatch attach` sees of a job from outside, on one node."""

from dataclasses import dataclass
from enum import Enum

from rankwatch.base.frames import Frame
from rankwatch.schema.phases import Phase
from rankwatch.schema.ras import RasReport


class Doing(str, Enum):
    MOVING = "moving"  # It goes through its code, or through its collectives.
    WORKING = "working"  # It stays in one place, and there is a sign of work.
    WAITING = "waiting"  # It stays in one collective, or in one wait for its GPU.
    BLOCKED = "blocked"  # It stays somewhere else, with no sign of work.
    STOPPED = "stopped"
    UNREAD = "unread"  # Its stack can't be read.


@dataclass(frozen=True, kw_only=True)
class SeenRank:
    rank: int
    node: str
    pid: int
    doing: Doing
    where: Frame | None = None
    phase: Phase | None = None
    within: str | None = None  # Set if that line isn't the main thread's, as in "a loader worker (pid 41)".
    call: str | None = None  # What it waits in.
    working: str | None = None  # The sign of work.
    retry_loop: Frame | None = None
    holds_gil: bool = False
    is_busy: bool = False  # Its training thread uses a CPU.
    on_gpu: bool = False


@dataclass(frozen=True, kw_only=True)
class SeenJob:
    key: str  # The same on all of the job's nodes.
    name: str
    ranks: tuple[SeenRank, ...]
    world_size: int | None = None
    may_have_other_nodes: bool = False
    seconds: float = 0.0  # How long the ranks that stand still have been seen to.
    ras: tuple[RasReport, ...] = ()
    remedy: str | None = None  # What to do so that unread stacks can be read.
    slurm_job: str | None = None
    are_numbers_guessed: bool = False  # The ranks are numbered in the order in which they started.
