"""Counts the open files of a rank and of each of its children, and tells what kind of file is piling up."""

import math
import os
import resource
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from rankwatch.agent.collectors.trend import Trend
from rankwatch.base.text import encodable
from rankwatch.schema.descriptors import OpenFiles

# Between counts: while a process is new or its count rises, and otherwise. The first is under a report's interval.
RISING_SECONDS, LEVEL_SECONDS = 0.9, 4.0
MIN_GROWN = 16  # Fewer new files than this are no growth.
STOPPED_SHARE = 0.25  # Growth has stopped if the count hasn't risen for this share of the time that it grew.
MAX_SHARE = 0.002  # Of a core, for each rank. Before Linux 6.2, a count takes a listing of every descriptor.
DESCRIBE_SECONDS, MAX_DESCRIBED = 15.0, 200  # How often the new files are looked at, and how many of them.
MAX_PATH_CHARACTERS = 200
_BY_PREFIX = {
    "socket:": "sockets",
    "pipe:": "pipes",
    "/dev/shm/torch_": "shared-memory tensors",
    "/dev/shm/": "shared-memory files",
    "/memfd:": "shared-memory files",
    "/dev/": "devices",
}
_ANONYMOUS, _DELETED = "anon_inode:", " (deleted)"


def count_open(pid: int) -> int:
    folder = f"/proc/{pid}/fd"
    return os.stat(folder).st_size or len(os.listdir(folder))  # noqa: PTH116, PTH208 - far quicker than pathlib.


def describe(pid: int, newest: int) -> tuple[str | None, str | None]:
    """The commonest kind among a process's newest open files, and the path of one.

    The kernel hands out the lowest free number, so files that pile up have the highest ones.
    """
    numbers = sorted(map(int, os.listdir(f"/proc/{pid}/fd")))[-newest:]  # noqa: PTH208
    kinds: Counter[str] = Counter()
    paths = {}
    for number in numbers[:: max(len(numbers) // MAX_DESCRIBED, 1)]:
        with suppress(OSError):  # It has been closed since.
            target = encodable(os.readlink(f"/proc/{pid}/fd/{number}"))  # noqa: PTH115
            kinds[kind := _kind(target)] += 1
            paths[kind] = target.removesuffix(_DELETED)[-MAX_PATH_CHARACTERS:] if target.startswith("/") else None
    return next(((kind, paths[kind]) for kind, _ in kinds.most_common(1)), (None, None))


def _kind(target: str) -> str:
    if target.startswith(_ANONYMOUS):
        return f"{target.removeprefix(_ANONYMOUS).strip('[]')} descriptors"
    otherwise = "deleted files" if target.endswith(_DELETED) else "files"
    return next((kind for prefix, kind in _BY_PREFIX.items() if target.startswith(prefix)), otherwise)


class _Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.growing: OpenFiles | None = None
        self.is_rising = True
        self._trend = Trend(MIN_GROWN)
        self._count, self._rose_at = 0, -math.inf
        self._described_at = -math.inf
        self._description: tuple[str | None, str | None] = (None, None)

    def read(self, now: float, step: int) -> None:
        count, self.growing = count_open(self.pid), None
        self.is_rising, self._count = count > self._count, count
        self._rose_at = now if self.is_rising else self._rose_at
        self._trend.add(count, now, step)
        if (growth := self._trend.growth) is None or growth.bytes_per_second <= 0:
            return
        if now - self._rose_at > STOPPED_SHARE * growth.seconds:
            return
        if (limit := resource.prlimit(self.pid, resource.RLIMIT_NOFILE)[0]) == resource.RLIM_INFINITY:
            return
        rate = growth.bytes_per_second  # The trend's unit is whatever it is given.
        if now - self._described_at >= DESCRIBE_SECONDS:
            self._described_at, self._description = now, describe(self.pid, round(rate * growth.seconds))
        self.growing = OpenFiles(
            pid=self.pid,
            count=count,
            limit=limit,
            per_second=rate,
            seconds=growth.seconds,
            first_step=growth.first_step,
            kind=self._description[0],
            example=self._description[1],
        )


class DescriptorWatch:
    """Follows the open files of a rank and of each child separately, since the limit applies to each process."""

    def __init__(self, pid: int, children: Callable[[], Sequence[int]]) -> None:
        self._pid, self._children = pid, children
        self._processes: dict[int, _Process] = {}
        self._due_at, self._steps = -math.inf, 0
        self._latest: OpenFiles | None = None

    def observe(self, steps: int, now: float) -> OpenFiles | None:
        """The process that will reach its limit first, if any is on its way. Only time in which steps end counts."""
        if now < self._due_at or steps == self._steps:  # The count falls if steps are withdrawn.
            return self._latest
        began, processes = time.thread_time(), {}
        for pid in (self._pid, *self._children()):
            with suppress(OSError):  # It has ended, or may not be read.
                process = self._processes.get(pid) or _Process(pid)
                process.read(now, steps)
                processes[pid] = process
        self._processes, self._steps = processes, steps
        growing = [process.growing for process in processes.values() if process.growing]
        self._latest = min(growing, key=lambda files: files.seconds_left, default=None)
        pause = RISING_SECONDS if any(process.is_rising for process in processes.values()) else LEVEL_SECONDS
        self._due_at = now + max(pause, (time.thread_time() - began) / MAX_SHARE)
        return self._latest
