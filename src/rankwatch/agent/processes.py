"""The CPU and memory of a rank, and of its loader workers apart."""

import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil

from rankwatch.schema.report import Usage

READ_EVERY_SECONDS = 1.0
# Telling a forked worker's own pages from those that it shares means a walk of its page tables, which stalls its
# `mmap` calls: 58 ms for 4 GiB. So it is done seldom, and never to the rank itself.
MIN_WALK_INTERVAL_SECONDS = 10.0
MAX_WALK_SHARE = 0.001
STARVATION_READINGS = 5  # They span about the shortest window in which a straggler is named.


class _Starvation:
    """How long a process's main thread was ready to run and got no CPU, be it from rivals or a cgroup's quota."""

    def __init__(self, pid: int) -> None:
        self._path = Path(f"/proc/{pid}/schedstat")
        self._readings: deque[tuple[float, int]] = deque(maxlen=STARVATION_READINGS)

    def ratio(self) -> float | None:
        try:
            self._readings.append((time.monotonic(), int(self._path.read_bytes().split()[1])))
        except (OSError, IndexError):
            return None
        (first_at, first), (last_at, last) = self._readings[0], self._readings[-1]
        return (last - first) / 1e9 / (last_at - first_at) if last_at > first_at else None


class _Worker:
    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)
        self.starvation = _Starvation(pid)
        self.cpu_seconds = 0.0
        self._inherited_bytes = 0
        self._walk_at = 0.0

    def own_bytes(self) -> int:
        now = time.monotonic()
        if now >= self._walk_at:
            full = self.process.memory_full_info()
            self._inherited_bytes = full.rss - full.shared - full.uss
            self._walk_at = now + max((time.monotonic() - now) / MAX_WALK_SHARE, MIN_WALK_INTERVAL_SECONDS)
        memory = self.process.memory_info()
        return max(int(memory.rss - memory.shared - self._inherited_bytes), 0)


class ProcessWatch:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._starvation = _Starvation(pid)
        self._workers: dict[int, _Worker] = {}
        self._workers_cpu_seconds = 0.0  # Includes workers that have ended, so that it never falls.
        self._read_at = -READ_EVERY_SECONDS
        self.latest: tuple[Usage | None, Usage | None] = (None, None)

    def worker_pids(self) -> list[int]:
        """Newest first, so that a helper started long before the loader comes last."""
        return sorted(self._workers, reverse=True)

    def usage(self) -> tuple[Usage | None, Usage | None]:
        if time.monotonic() - self._read_at >= READ_EVERY_SECONDS:
            self._read_at = time.monotonic()
            try:
                rank = psutil.Process(self.pid)
                own = Usage(_cpu_seconds(rank), rank.memory_info().rss, self._starvation.ratio())
                self.latest = own, self._read_workers()
            except (psutil.Error, OSError):
                self.latest = None, None
        return self.latest

    def _read_workers(self) -> Usage:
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
        starved = [ratio for worker in workers.values() if (ratio := worker.starvation.ratio()) is not None]
        return Usage(self._workers_cpu_seconds, memory_bytes, max(starved, default=None))


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _descendants(pid: int) -> list[int]:
    """The kernel's own list where it has one, since psutil reads every process on the node."""
    if not Path("/proc/thread-self/children").exists():
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    children = []
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += [int(child) for child in (task / "children").read_bytes().split()]
    return children + [descendant for child in children for descendant in _descendants(child)]
