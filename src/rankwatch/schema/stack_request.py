"""The types of a stack dump: every rank's stacks and, in a hang, each rank's own report of what it waits for."""

from collections.abc import Iterable
from dataclasses import replace

from rankwatch.base.frames import Frame
from rankwatch.base.records import Record
from rankwatch.schema.ending import Failure
from rankwatch.schema.flight import Flight

STACK_REQUEST_FILE = "inquiry.json"  # In the node's folder. Each rank answers in a file of its own.
MAX_FRAMES = 100  # Only the innermost frames of a stack are kept.
MAX_THREADS = 32  # Of one process.
# A rank that holds the GIL can still write its stack from a C handler. Few programs use the last real-time signals.
STACK_SIGNAL = 63


class StackRequest(Record):
    id: str
    hung: bool = False  # Only then may a rank query its device, which would break a graph capture.


class Stack(Record):
    thread: str | None
    is_main: bool
    frames: tuple[Frame, ...]  # Innermost first.
    native_id: int | None = None  # The kernel's number for the thread. Only py-spy gives this and the next.
    holds_gil: bool = False


class DeadThread(Record, kw_only=True):
    """A thread of a rank, or a task of a thread pool, that an exception has ended."""

    name: str
    failure: Failure
    step: int  # The last that the rank had finished by then.
    is_awaited: bool = False  # The training thread waits on a queue, or the like, that this thread held.


class SelfReport(Record, kw_only=True):
    """A rank's own answer to a stack request. A rank that can't get the GIL gives none."""

    id: str = ""
    is_whole: bool = False  # False while the rank is still querying its GPU, which can block.
    stacks: tuple[Stack, ...] = ()
    flight: Flight | None = None
    device_waits: bool | None = None  # Whether its GPU is waiting for other ranks, or in work of its own.
    out_of_data: bool = False  # Its loader has ended since its last step.
    handling: Failure | None = None  # An exception that the rank is still handling.
    dead_thread: DeadThread | None = None


class StackGroup(Record, kw_only=True):
    """A stack, and all the ranks that have it."""

    ranks: tuple[int, ...]
    process: str  # `trainer` or `worker`.
    thread: str
    where: Frame | None
    frames: tuple[Frame, ...]


class RankSnapshot(Record, kw_only=True):
    """What an agent found out about one rank: the line that it is at, and its own answer."""

    where: Frame | None = None
    within: str | None = None  # Set if that line isn't the main thread's, as in "a loader worker (pid 41)".
    is_working: bool = False  # Measured only for a rank that hasn't called `init()`.
    retry_loop: Frame | None = None  # The loop that it goes round without getting anywhere.
    self_report: SelfReport | None = None  # None if the rank didn't answer.


class Stacks(Record):
    """What `/api/v1/stacks` returns."""

    stacks: tuple[StackGroup, ...] = ()
    missing: tuple[int, ...] = ()  # Ranks whose stacks couldn't be read.


def merged(groups: Iterable[StackGroup]) -> tuple[StackGroup, ...]:
    """Merge identical stacks into one entry. Trainers' main threads come first, and among them the rarest stack."""
    alike: dict[tuple[object, ...], tuple[StackGroup, set[int]]] = {}
    for group in groups:
        alike.setdefault((group.process, group.thread, group.frames), (group, set()))[1].update(group.ranks)
    found = [replace(group, ranks=tuple(sorted(ranks))) for group, ranks in alike.values()]
    return tuple(sorted(found, key=lambda g: (g.process != "trainer", g.thread != "MainThread", len(g.ranks), g.ranks)))
