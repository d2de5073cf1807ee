"""Says which system call a thread is blocked in, and on which descriptors. It only reads /proc, and pauses nothing."""

import platform
import re
import struct
import time
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

MAX_DESCRIPTORS = 1024  # Of one `poll` or `select`. That is `select`'s own limit.
_TIMER_ABSTIME = 1


class Call(Enum):
    RUNNING = auto()  # It is on a CPU, or ready for one.
    TRANSFER = auto()  # A read, a write or a connect, on one descriptor.
    POLL = auto()
    SLEEP = auto()
    LOCK = auto()  # Every wait for a lock, a queue, an event or another thread.
    OTHER = auto()
    UNKNOWN = auto()  # The kernel doesn't say, as when stacks may not be read.


# From the kernel's system call tables.
_NUMBERS = {
    "x86_64": {
        "transfer": (0, 1, 19, 20, 42, 44, 45, 46, 47),
        "poll": (7, 271),
        "select": (23, 270),
        "epoll": (232, 281, 441),
        "nanosleep": (35,),
        "clock_nanosleep": (230,),
        "futex": (202,),
    },
    "aarch64": {
        "transfer": (63, 64, 65, 66, 203, 206, 207, 211, 212),
        "poll": (73,),
        "select": (72,),
        "epoll": (22, 441),
        "nanosleep": (101,),
        "clock_nanosleep": (115,),
        "futex": (98,),
    },
}
_NAMES = {number: name for name, numbers in _NUMBERS.get(platform.machine(), {}).items() for number in numbers}


@dataclass(frozen=True)
class Blocking:
    call: Call
    descriptors: tuple[int, ...] = ()
    sleep_seconds: float | None = None  # The most that is left of a sleep.
    on_pipe: bool = False  # It reads or writes a pipe, which for a named one the descriptor doesn't show.


@dataclass(frozen=True)
class ThreadUse:
    cpu_seconds: float = 0.0
    wakeups: int = 0  # How often it has been given a CPU.


def thread_ids(pid: int) -> list[int]:
    try:
        return [int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()]
    except OSError:
        return []


def use_of(pid: int, thread: int) -> ThreadUse:
    try:
        nanoseconds, _, wakeups = map(int, Path(f"/proc/{pid}/task/{thread}/schedstat").read_bytes().split())
    except (OSError, ValueError):
        return ThreadUse()
    return ThreadUse(nanoseconds / 1e9, wakeups)


def blocking_of(pid: int, thread: int) -> Blocking:
    try:
        number, *words = Path(f"/proc/{pid}/task/{thread}/syscall").read_text().split()
        if number == "running":
            return Blocking(Call.RUNNING)
        blocking = _decode(pid, _NAMES.get(int(number)), [int(word, 16) for word in words])
        return replace(blocking, on_pipe=_is_on_pipe(pid, thread)) if blocking.call is Call.TRANSFER else blocking
    except (OSError, ValueError, IndexError, OverflowError, struct.error):
        return Blocking(Call.UNKNOWN)


def _is_on_pipe(pid: int, thread: int) -> bool:
    """This asks where the kernel has parked the thread, since `stat` blocks on a file server that is down."""
    try:
        return "pipe" in Path(f"/proc/{pid}/task/{thread}/wchan").read_text()
    except OSError:
        return False


def _decode(pid: int, name: str | None, arguments: list[int]) -> Blocking:
    if name == "transfer":
        return Blocking(Call.TRANSFER, (arguments[0],))
    if name == "epoll":
        watched = re.findall(r"^tfd:\s+(\d+)", Path(f"/proc/{pid}/fdinfo/{arguments[0]}").read_text(), re.M)
        return Blocking(Call.POLL, tuple(map(int, watched)))
    if name == "poll":
        entries = _memory(pid, arguments[0], 8 * min(arguments[1], MAX_DESCRIPTORS))
        return Blocking(Call.POLL, tuple(descriptor for (descriptor,) in struct.iter_unpack("=i4x", entries)))
    if name == "select":
        if not (count := min(arguments[0], MAX_DESCRIPTORS)):  # `time.sleep` before Python 3.11.
            return Blocking(Call.SLEEP)
        sets = [int.from_bytes(_memory(pid, address, (count + 7) // 8), "little") for address in arguments[1:3]]
        return Blocking(Call.POLL, tuple(bit for bit in range(count) if (sets[0] | sets[1]) >> bit & 1))
    if name == "nanosleep":
        return Blocking(Call.SLEEP, sleep_seconds=_seconds_at(pid, arguments[0]))
    if name == "clock_nanosleep":
        now = time.clock_gettime(arguments[0]) if arguments[1] & _TIMER_ABSTIME else 0.0
        return Blocking(Call.SLEEP, sleep_seconds=_seconds_at(pid, arguments[2]) - now)
    if name == "futex":
        return Blocking(Call.LOCK)
    return Blocking(Call.OTHER if _NAMES else Call.UNKNOWN)


def _seconds_at(pid: int, address: int) -> float:
    seconds, nanoseconds = struct.unpack("=qq", _memory(pid, address, 16))
    return float(seconds + nanoseconds / 1e9)


def _memory(pid: int, address: int, length: int) -> bytes:
    if not address or not length:
        return b""
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        memory.seek(address)
        return memory.read(length)
