"""What a console log or a kernel log says, as the readers record it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch.base.frames import Frame
from rankwatch.schema.ending import Failure

DEFAULT_GROUP = "0"


class Writer(NamedTuple):
    """The process that a line is from or about, as far as the line or its file's name says."""

    stream: str = ""  # The file, with the label of the pod, host or Slurm task. Its lines are in the order of time.
    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None  # Slurm's. It is a rank, or a node if it runs torchrun.
    host: str | None = None
    pid: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Event:
    writer: Writer
    file: str
    line: int
    order: int  # Rises through the file. A line has many events if carriage returns divide it.
    progress: int  # How many lines of training progress came before it. Long stretches of them count as a few.
    step: int | None = None  # The last one printed before it.
    time: str | None = None  # The line's timestamp, as text that sorts.


@dataclass(frozen=True, kw_only=True, slots=True)
class Raised(Event):
    """A Python traceback, or a C++ exception."""

    failure: Failure
    length_lines: int = 0
    first_where: Frame | None = None  # The line of `failure.origin`.
    is_uncaught: bool = False  # It was printed by code that runs only as the process dies.
    is_native: bool = False  # A C++ exception, which aborts the process.
    is_from_top: bool = False  # It passed through the script's outermost frame, so no function caught it.
    is_quoted: bool = False  # A launcher repeats it as it gives up.
    in_thread: bool = False  # It ended a thread or a child process, and not the rank.


@dataclass(frozen=True, kw_only=True, slots=True)
class Crashed(Event):
    """The stack that `faulthandler` prints on a fatal signal."""

    signal: int | None
    where: Frame | None


@dataclass(frozen=True, kw_only=True, slots=True)
class Waited(Event):
    """What NCCL's watchdog says of a rank when a collective has timed out, on that rank or on another."""

    timed_out: bool = False
    is_frozen: bool = False  # The watchdog itself was stuck, behind the GIL or a CUDA call.
    is_folded: bool = False  # Ray printed this one line in place of several ranks' lines.
    group: str | None = None
    group_rank: int | None = None
    sequence: int | None = None
    name: str | None = None
    elements: str | None = None
    timeout_seconds: float | None = None
    enqueued: int | None = None
    completed: int | None = None
    where: Frame | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Exited(Event):
    """A launcher's word that a process has failed. `writer` is that process."""

    status: int | None = None
    signal: int | None = None
    oom_killed: bool = False
    launcher: str | None = None  # Set on the line with which torchrun ends an attempt.
    noticed_at: str | None = None  # That line's own time, as text that sorts.
    complaint: str | None = None  # A line just before it that reads like an error, and is no traceback.
    is_task: bool = False  # It is srun's word, about a rank or about a node's torchrun.


@dataclass(frozen=True, kw_only=True, slots=True)
class Closed(Event):
    """A launcher is ending a rank. `writer.pid` is that rank's."""

    launcher: str
    was_running: bool = True


@dataclass(frozen=True, kw_only=True, slots=True)
class Stopped(Event):
    """The job or its launcher was told to stop."""

    reason: str  # Completes the sentence "The job was ...".
    by_scheduler: bool = False  # So it holds for every node.
    is_explained: bool = False  # The reason is given. Slurm also cancels a step because one of its tasks has failed.


@dataclass(frozen=True, kw_only=True, slots=True)
class NodeFailed(Event):
    """Slurm lost a node. `writer.host` is that node, if Slurm names it."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RanOutOfMemory(Event):
    """A scheduler's word that a process of the job was killed for the host's memory. It doesn't say which."""


class GpuError(NamedTuple):
    """An error of NVIDIA's driver in a kernel log."""

    host: str | None
    pci_address: str
    xid: int | None  # None for a GPU that fell off the bus with no Xid.
    is_fatal: bool = False  # The line says so, or says that the GPU needs a reset.
    on_switch: bool = False  # An NVSwitch's SXid, which has numbers of its own.


class OomKill(NamedTuple):
    host: str | None
    pid: int
    name: str
    resident_bytes: int | None
    by_cgroup: bool


@dataclass(kw_only=True)
class Log:
    """The records of one file."""

    file: str
    job: str  # Files with the same value are certainly from one job. Others may be.
    is_of_one_rank: bool = False  # By its name.
    is_named_by_slurm: bool = False
    attempt: int | None = None  # From the folder's name, under torchrun's --log-dir.
    events: list[Event] = field(default_factory=list)  # In the file's order.
    writers: set[Writer] = field(default_factory=set)
    world_size: int = 0  # The largest that a line states.
    lines: int = 0
    progress: int = 0
    gpu_errors: dict[GpuError, int] = field(default_factory=dict)  # With the number of lines of each.
    gpu_error_times: dict[GpuError, str] = field(default_factory=dict)  # Of each one's last line, as written there.
    failed_at: str | None = None  # The date and time of a console's last event, if the log gives them.
    gpu_uuids: dict[str, str] = field(default_factory=dict)  # By host and PCI address, with a space between.
    oom_kills: list[OomKill] = field(default_factory=list)
    has_torchrun: bool = False
    is_console: bool = False
    is_kernel: bool = False
    skipped_bytes: int = 0  # Of a log that is full of errors, the middle is only searched for the decisive ones.
    whole_from: int = 0  # If some of those were left out too, the `order` from which none is.
