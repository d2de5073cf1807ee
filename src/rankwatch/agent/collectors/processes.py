"""Reads the CPU and memory use of a rank, and separately that of its loader workers."""

import os
import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rankwatch.agent.collectors.cores import pinned_among
from rankwatch.agent.collectors.pages import own_anonymous_bytes
from rankwatch.base.process import read_kernel_file
from rankwatch.schema.report import Usage

READ_EVERY_SECONDS = 0.9  # So that reports a second apart each have a new reading.
MAX_SAMPLING_SHARE = 0.005  # The share of a core, for each rank, that sampling its workers' page tables may use.
STARVATION_READINGS = 5  # They span about the shortest window in which a straggler is named.
STARVATION_SECONDS = 6.0  # An older reading is from before a gap in the reports, and would dilute a new fault.
_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


@dataclass(frozen=True)
class Held:
    """The memory that a rank holds and the kernel can't reclaim. Pages of mapped files are not counted."""

    at: float
    trainer_bytes: int
    workers_bytes: int
    shared_bytes: int = 0  # Shared memory that the trainer has touched.
    node_shared_bytes: int = 0  # All shared memory on the node.


class _Starvation:
    """Measures how long a process's main thread waited for a CPU, due to other processes or a cgroup's quota."""

    def __init__(self, pid: int) -> None:
        self._path = f"/proc/{pid}/schedstat"
        self._readings: deque[tuple[float, int]] = deque(maxlen=STARVATION_READINGS)

    def ratio(self) -> float | None:
        try:
            self._readings.append((time.monotonic(), int(read_kernel_file(self._path).split()[1])))
        except (OSError, IndexError):
            return None
        while len(self._readings) > 2 and self._readings[-1][0] - self._readings[0][0] > STARVATION_SECONDS:
            self._readings.popleft()
        (first_at, first), (last_at, last) = self._readings[0], self._readings[-1]
        return (last - first) / 1e9 / (last_at - first_at) if last_at > first_at else None


class _Worker:
    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)
        self.starvation = _Starvation(pid)
        self.cpu_seconds = 0.0
        self.sampled_at = 0.0
        self._inherited_bytes: int | None = None
        self.sample_pages()

    def sample_pages(self) -> None:
        self.sampled_at = time.monotonic()
        resident = self._anonymous_bytes()
        try:
            self._inherited_bytes = resident - min(own_anonymous_bytes(self.process.pid), resident)
        except OSError:  # With no page table, only growth since the first reading is counted.
            self._inherited_bytes = resident if self._inherited_bytes is None else self._inherited_bytes

    def own_bytes(self) -> int:
        return max(self._anonymous_bytes() - (self._inherited_bytes or 0), 0)

    def _anonymous_bytes(self) -> int:
        memory = self.process.memory_info()
        return int(memory.rss - memory.shared)


class ProcessWatch:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._starvation = _Starvation(pid)
        self._workers: dict[int, _Worker] = {}
        self._workers_cpu_seconds = 0.0  # Includes workers that have ended, so that it never falls.
        self._read_at = -READ_EVERY_SECONDS
        self._sample_at = 0.0
        self.latest: tuple[Usage | None, Usage | None] = (None, None)
        self.held: Held | None = None

    def worker_pids(self) -> list[int]:
        """The rank's descendants, newest first, so that a helper started before the loader comes last."""
        return sorted(self._workers, reverse=True)

    def usage(self) -> tuple[Usage | None, Usage | None]:
        """The usage of the rank and of its workers, or None for both if the process can't be read."""
        if time.monotonic() - self._read_at >= READ_EVERY_SECONDS:
            self._read_at = time.monotonic()
            try:
                rank = psutil.Process(self.pid)
                own = Usage(_cpu_seconds(rank), rank.memory_info().rss, self._starvation.ratio())
                workers = self._read_workers()
                self.latest, self.held = (own, workers), self._read_held(workers)
            except (psutil.Error, OSError):
                self.latest, self.held = (None, None), None
        return self.latest

    def _read_held(self, workers: Usage) -> Held:
        sizes = _sizes(f"/proc/{self.pid}/status")
        return Held(
            at=self._read_at,
            trainer_bytes=sizes.get(b"RssAnon", 0) + sizes.get(b"VmSwap", 0),
            workers_bytes=workers.memory_bytes,
            shared_bytes=sizes.get(b"RssShmem", 0),
            node_shared_bytes=_sizes("/proc/meminfo").get(b"Shmem", 0),
        )

    def _sample_a_worker(self) -> None:
        if self._workers and time.monotonic() >= self._sample_at:
            began = time.thread_time()
            with suppress(psutil.Error):
                min(self._workers.values(), key=lambda worker: worker.sampled_at).sample_pages()
            self._sample_at = self._read_at + (time.thread_time() - began) / MAX_SAMPLING_SHARE

    def _read_workers(self) -> Usage:
        self._sample_a_worker()
        workers, memory_bytes = {}, 0
        for pid in _descendants(self.pid):
            with suppress(psutil.Error, OSError):
                worker = self._workers.get(pid) or _Worker(pid)
                cpu_seconds = _cpu_seconds(worker.process)
                memory_bytes += worker.own_bytes()
                self._workers_cpu_seconds += max(cpu_seconds - worker.cpu_seconds, 0.0)
                worker.cpu_seconds = cpu_seconds
                workers[pid] = worker
        self._workers = workers
        starved = {pid: ratio for pid, worker in workers.items() if (ratio := worker.starvation.ratio()) is not None}
        most = max(starved.values(), default=None)
        return Usage(self._workers_cpu_seconds, memory_bytes, most, pinned_among(starved))


def _sizes(path: str) -> dict[bytes, int]:
    return {name: int(kib) * 1024 for name, kib in re.findall(rb"^(\w+):\s+(\d+) kB", read_kernel_file(path), re.M)}


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _descendants(pid: int) -> list[int]:
    """The pids below a process. Uses the kernel's list if it has one, since psutil reads every process."""
    if not _KERNEL_LISTS_CHILDREN:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    children: list[int] = []
    with suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208 - several times faster than `Path`.
            with suppress(OSError):
                children += map(int, read_kernel_file(f"/proc/{pid}/task/{task}/children").split())
    return children + [descendant for child in children for descendant in _descendants(child)]
