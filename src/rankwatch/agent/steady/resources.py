"""Tells whether the node's memory or open files have grown or are running out, or a GPU has anything to report."""

import math
import mmap
from collections import deque
from collections.abc import Callable, Sequence

from rankwatch.agent.collectors.descriptors import MIN_GROWN, count_open
from rankwatch.agent.collectors.gpus import Cards
from rankwatch.agent.collectors.trend import MIN_GROWN_BYTES
from rankwatch.agent.ranks.rank_view import RankView
from rankwatch.base.process import read_kernel_file
from rankwatch.schema.report import NodeMemory
from rankwatch.schema.slot import Live

READ_SECONDS = 4.0  # Between readings of the kernel's files, which cost more than all the rest of a look.
RECENT_READINGS = 7  # A peak is forgotten after this many, which is about one gap, so that it hides no later growth.
NODE_SHARE = 0.01  # The growth that counts in the node's memory or /dev/shm, which other programs use too.
# Memory is running out below both of these. They are well above the levels at which `memory_pressure` opens.
LOW_SHARE, LOW_BYTES = 0.2, 48 * 2**30


class _Level:
    """Follows one quantity, such as resident memory, and tells each time that it has risen by `least_rise`."""

    def __init__(self, least_rise: float) -> None:
        self._least_rise = least_rise
        self._recent: deque[float] = deque(maxlen=RECENT_READINGS)
        self._mark = math.inf

    def has_risen(self, value: float) -> bool:
        """Whether the value has risen by enough since this was last true. Ups and downs below a peak don't count."""
        self._recent.append(value)
        self._mark = min(self._mark, max(self._recent))
        if has_risen := value - self._mark >= self._least_rise:
            self._mark = value
        return has_risen


class ResourceWatch:
    def __init__(self, read_memory: Callable[[], NodeMemory]) -> None:
        self._read_memory = read_memory
        self._read_at = -math.inf
        self._events: list[object] = []
        self._resident, self._copied, self._tensors, self._on_gpus = (_Level(MIN_GROWN_BYTES / 2) for _ in range(4))
        self._files, self._node, self._shm = _Level(MIN_GROWN / 2), _Level(NODE_SHARE), _Level(NODE_SHARE)

    def has_changed(self, views: Sequence[RankView], cards: Cards, now: float) -> bool:
        # A page that a forked worker copies leaves its resident size the same. Only the reading for a report finds it.
        copied = sum([held.workers_bytes for view in views if (held := view.processes.held)])
        has_changed = self._have_gpus_changed(views, cards) | self._copied.has_risen(copied)
        if now - self._read_at >= READ_SECONDS:
            self._read_at = now
            has_changed |= self._have_processes_grown(views) | self._is_node_filling()
        return has_changed

    def _have_gpus_changed(self, views: Sequence[RankView], cards: Cards) -> bool:
        lives, readings = [view.slot.live for view in views], cards.readings
        before, self._events = self._events, [(live[Live.PEAK_BYTES], live[Live.ALLOCATOR_RETRIES]) for live in lives]
        self._events += [(gpu.lost, gpu.xids, gpu.new_uncorrected_errors, gpu.recovery_action) for gpu in readings]
        self._events += [gpu.pids for gpu in readings]
        return (
            self._tensors.has_risen(sum([live[Live.ALLOCATED_BYTES] for live in lives]))
            | self._on_gpus.has_risen(sum([gpu.memory_used_bytes or 0 for gpu in readings]))
            | (self._events != before)
            | any(gpu.slowed_by or gpu.silent_seconds for gpu in readings)
        )

    def _have_processes_grown(self, views: Sequence[RankView]) -> bool:
        pids = [pid for view in views for pid in (view.processes.pid, *view.processes.worker_pids())]
        try:
            resident, files = sum(map(_anonymous_bytes, pids)), sum(map(count_open, pids))
        except OSError:  # A worker has ended, and the next reports find those that replace it.
            return True
        return self._resident.has_risen(resident) | self._files.has_risen(files)

    def _is_node_filling(self) -> bool:
        memory, is_filling = self._read_memory(), False
        for level, available, limit in (
            (self._node, memory.available_bytes, memory.limit_bytes),
            (self._shm, memory.shm_available_bytes, memory.shm_limit_bytes),
        ):
            if available is not None and limit:
                is_filling |= level.has_risen(1 - available / limit) or available < min(LOW_SHARE * limit, LOW_BYTES)
        return is_filling


def _anonymous_bytes(pid: int) -> int:
    _, resident, shared, *_ = read_kernel_file(f"/proc/{pid}/statm").split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE
