"""Follows the growth of one rank's memory: its process's, its loader workers' and its GPU's.

A reading counts only if a step has ended since the last one, so loading, evaluation and checkpoints are not growth.
"""

import math
from collections import deque
from collections.abc import Sequence

from rankwatch.agent.collectors.processes import Held, ProcessWatch
from rankwatch.agent.collectors.trend import Trend
from rankwatch.schema.hardware import GpuRoom, Holder, RankMemory
from rankwatch.schema.rank import AllocatorMemory, Setup
from rankwatch.schema.report import GpuReading, RankReport
from rankwatch.schema.slot import Live

RECENT_SECONDS = 120.0  # Covers several steps of all but the slowest jobs.
WARM_UP_STEPS = 10  # Autotuning and searches for a batch size set peaks, and cause retries, that never come back.
ROOM_READINGS = 3  # Free GPU memory is the most of this many readings, as NVML and torch are read at different times.


class MemoryWatch:
    def __init__(self, processes: ProcessWatch, live: Sequence[float]) -> None:
        self._processes, self._live = processes, live
        self._latest: RankMemory | None = None
        self._trainer, self._workers, self._tensors, self._outside_torch = (Trend() for _ in range(4))
        self._read_at, self._steps = -math.inf, 0
        self._epoch_ended_at: float | None = None
        self._peak_bytes, self._peaked_at = 0, -math.inf
        self._retries = 0
        self._shared_elsewhere: int | None = None
        self._retried_at: deque[float] = deque()
        self._rooms: deque[GpuRoom] = deque(maxlen=ROOM_READINGS)

    def observe(self, report: RankReport, card: GpuReading | None, setup: Setup | None) -> RankMemory | None:
        held = self._processes.held
        # The count of steps falls if the first ones turn out to have been an evaluation.
        if held is None or held.at <= self._read_at or report.steps == self._steps:
            return self._latest
        now, allocator = held.at, report.allocator
        if self._epoch_ended_at is None and self._live[Live.PAST_FIRST_EPOCH]:
            self._epoch_ended_at = now
        if allocator is not None:
            self._follow_allocator(allocator, now)
        self._read_at, self._steps = now, report.steps
        # Under MIG, NVML's figures are the whole card's.
        card = card if card is not None and not card.mig else None
        used = card.memory_used_bytes if card else None
        series = (
            (Holder.TRAINER, self._trainer, held.trainer_bytes + self._shared_bytes(held)),
            (Holder.WORKERS, self._workers, held.workers_bytes),
            (Holder.GPU, self._tensors, allocator.allocated_bytes if allocator else None),
            (Holder.GPU, self._outside_torch, used and used - (allocator.reserved_bytes if allocator else 0)),
        )
        for _, trend, size in series:
            if size is not None:
                trend.add(size, now, report.steps, self._epoch_ended_at)
        rising = [(holder, trend.growth) for holder, trend, _ in series if trend.growth]
        rising.sort(key=lambda pair: pair[1].bytes_per_second * pair[1].seconds)  # `dict` keeps each holder's largest.
        if room := self._room(allocator, card, setup, now):
            self._rooms.append(room)
        best = max(self._rooms, key=lambda room: room.available_bytes) if len(self._rooms) == ROOM_READINGS else None
        self._latest = RankMemory(
            growth=tuple(dict(rising).items()),
            gpu=best,
            readings=1 + (self._latest.readings if self._latest else 0),
            recent_retries=len(self._retried_at),
        )
        return self._latest

    def _shared_bytes(self, held: Held) -> int:
        """The trainer's shared memory, counted only as far as the node's total has grown.

        So batches from workers that the trainer keeps count as growth, and reading an existing shared data set doesn't.
        """
        if self._shared_elsewhere is None:
            self._shared_elsewhere = held.node_shared_bytes - held.shared_bytes
        return max(min(held.shared_bytes, held.node_shared_bytes - self._shared_elsewhere), 0)

    def _follow_allocator(self, allocator: AllocatorMemory, now: float) -> None:
        if self._steps > WARM_UP_STEPS and self._peak_bytes:
            if allocator.peak_bytes != self._peak_bytes:
                self._peaked_at = now
            if allocator.retries > self._retries:
                self._retried_at.append(now)
        self._peak_bytes, self._retries = allocator.peak_bytes, allocator.retries
        while self._retried_at and now - self._retried_at[0] > RECENT_SECONDS:
            self._retried_at.popleft()

    def _room(
        self, allocator: AllocatorMemory | None, card: GpuReading | None, setup: Setup | None, now: float
    ) -> GpuRoom | None:
        """How much GPU memory is left once a step has what it needs, or None if the GPU's size is unknown."""
        needed = 0
        if allocator is not None:
            # The peak is the process's highest ever, so it describes current steps only if it changed recently.
            needed = allocator.peak_bytes if now - self._peaked_at <= RECENT_SECONDS else allocator.allocated_bytes
        if card is not None and card.memory_total_bytes and card.memory_used_bytes is not None:
            limit = card.memory_total_bytes
            free = limit - card.memory_driver_bytes - card.memory_used_bytes
            available = min(free + (allocator.reserved_bytes if allocator else 0), limit) - needed
        elif allocator is not None and setup is not None and setup.gpu_bytes:
            limit, available = setup.gpu_bytes, setup.gpu_bytes - needed
        else:
            return None
        return GpuRoom(available_bytes=max(available, 0), limit_bytes=limit)
