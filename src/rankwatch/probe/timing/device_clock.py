"""Times the phases on a GPU's clock, without ever waiting for the GPU.

Each switch of bucket records a pooled CUDA event on the compute stream. The host's other operations on its buckets are
queued behind those events, and replayed here once the events have completed.
"""

from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from rankwatch.probe import cuda
from rankwatch.probe.slot import SlotWriter
from rankwatch.probe.timing.buckets import STEP_PHASE_COUNT, WAIT
from rankwatch.schema.slot import SECTIONS_AT, Column, Live

# A sharded 100-layer model records about 1,200 events a pass, and the host is at most a few passes ahead.
MAX_EVENTS = 8192
MAX_QUEUED = 4 * MAX_EVENTS  # Past this, only the newest totals are kept. They are running totals, so none is lost.
CAUGHT_UP_SECONDS = 0.001  # A device this close behind the host is being kept waiting by it.
# The host's and the GPU's clocks drift apart by less, so the estimated lag decays by this share of time.
CLOCK_DRIFT = 1e-4
# Polls at exit, about a millisecond in all. An idle GPU completes the last event in that time, and a busy one isn't
# waited for.
CLOSING_READS = 500
MEMORY_EVERY_SECONDS = 1.0  # The allocator's statistics are a dict of some hundred entries, too costly for each step.


class DeviceClock:
    def __init__(self, index: int, slot: SlotWriter, seconds: Sequence[float], steps: int) -> None:
        """Take over from the host's clock, with its `seconds` so far."""
        self.index = index
        self.stream = cuda.current_stream(index)
        self.started_at = monotonic()
        self._slot = slot
        self._pool: list[Any] = []
        self._events_made = 0
        self._queue: deque[tuple[Any, Callable[..., None], tuple[Any, ...]]] = deque()
        self._memory_at = -MEMORY_EVERY_SECONDS
        self._overflowed = False
        # The rest is the state of the replay.
        self._seconds = list(seconds)
        self._timed = list(seconds[:STEP_PHASE_COUNT])
        self._timed_steps = self._step = steps
        self._host_seconds = self._total_seconds = sum(self._timed)
        self._host_bound = [0.0] * len(seconds)
        self._elapsed = self._lag = self._marked_at = 0.0
        self._sections: list[float] = []
        self._last_event: Any = None
        self._rates: list[float] = []
        self._whole = True
        self.mark(0, self.started_at)

    def follow_stream(self) -> None:
        """Record later events on the current stream. Call it where that is the stream that computes."""
        if not cuda.is_capturing():
            self.stream = cuda.current_stream(self.index)

    def mark(self, bucket: int, now: float) -> None:
        """Record an event that ends a stretch of `bucket`. `now` is the host's time."""
        if cuda.is_capturing():
            return
        if self._pool:
            event = self._pool.pop()
        elif self._events_made < MAX_EVENTS:
            self._events_made += 1
            event = cuda.new_event()
        else:
            self._later(self._lose_step)
            return
        event.record(self.stream)
        self._queue.append((event, self._charge, (event, bucket, now)))

    def move(self, source: int, target: int) -> None:
        self._later(self._move, source, target)

    def open_section(self) -> None:
        self._later(self._open_section)

    def close_section(self, index: int) -> None:
        self._later(self._close_section, index)

    def publish(self, totals: list[float], rates: Sequence[Any], *, closing: bool) -> None:
        self._later(self._publish, totals, tuple(rates), closing)
        for _ in range(CLOSING_READS if closing else 1):
            self.read()
        if closing and (self._queue or self._overflowed):  # The device is still busy: keep the counts, untimed.
            self._lose_step()
            self._publish(totals, self._rates, closing)
        if closing or monotonic() - self._memory_at >= MEMORY_EVERY_SECONDS:
            self._read_memory()

    def read(self) -> None:
        """Replay the queue up to the first event that hasn't completed. Only the training thread may call this."""
        if cuda.is_capturing():
            return
        queue = self._queue
        while queue and (queue[0][0] is None or queue[0][0].query()):
            _, replay, arguments = queue.popleft()
            replay(*arguments)

    def is_waiting(self, bucket: int) -> bool | None:
        """Return True if the GPU waits for other ranks, False if it is busy with its own work, and None if it is idle.

        Only this method may be called from another thread, and only in a hang: its queries break a CUDA graph capture.
        """
        for event, _, arguments in tuple(self._queue):
            if event is not None and not event.query():
                return bool(arguments[1] == WAIT)
        return True if bucket == WAIT else None

    def _later(self, replay: Callable[..., None], *arguments: Any) -> None:
        if len(self._queue) >= MAX_QUEUED:
            self._overflowed = True
            return
        if self._overflowed:
            self._overflowed = False
            self._queue.append((None, self._lose_step, ()))
        self._queue.append((None, replay, arguments))

    def _charge(self, event: Any, bucket: int, marked_at: float) -> None:
        if self._last_event is not None:
            # After a change of stream, the later event can complete first.
            seconds = max(self._last_event.elapsed_time(event), 0.0) / 1e3
            self._seconds[bucket] += seconds
            self._elapsed += seconds
            self._lag = max(self._lag + seconds - (marked_at - self._marked_at) * (1 + CLOCK_DRIFT), 0.0)
            if self._lag < CAUGHT_UP_SECONDS:
                self._host_bound[bucket] += seconds
            self._pool.append(self._last_event)
        self._last_event, self._marked_at = event, marked_at

    def _lose_step(self) -> None:
        self._whole = False

    def _move(self, source: int, target: int) -> None:
        for seconds in (self._seconds, self._host_bound):
            seconds[target] += seconds[source]
            seconds[source] = 0.0

    def _open_section(self) -> None:
        self._sections.append(self._elapsed)

    def _close_section(self, index: int) -> None:
        if self._sections:
            self._slot.live[SECTIONS_AT + index] += self._elapsed - self._sections.pop()

    def _publish(self, totals: list[float], rates: Sequence[Any], closing: bool) -> None:
        step, host_seconds = int(totals[Column.STEP]), totals[Column.SECONDS]
        if self._whole:
            self._total_seconds += sum(self._seconds[:STEP_PHASE_COUNT]) - sum(self._timed)
            self._timed = self._seconds[:STEP_PHASE_COUNT]
            self._timed_steps += step - self._step
        else:
            self._total_seconds += host_seconds - self._host_seconds
            self._seconds = self._timed + [0.0] * (len(self._seconds) - STEP_PHASE_COUNT)
            self._whole = True
        self._step, self._host_seconds = step, host_seconds
        totals[Column.SECONDS] = self._total_seconds
        totals[Column.TIMED_STEPS] = self._timed_steps
        totals[Column.PHASES :] = self._timed + self._host_bound[:STEP_PHASE_COUNT]
        # A rate that is a tensor was copied to the host ahead of the step's last event.
        self._rates = [float(rate) for rate in rates]
        self._slot.write_record(totals, self._rates, closing=closing)

    def _read_memory(self) -> None:
        self._memory_at = monotonic()
        if memory := cuda.allocator_memory(self.index):
            live = self._slot.live
            live[Live.ALLOCATED_BYTES] = memory.allocated_bytes
            live[Live.PEAK_BYTES] = memory.peak_bytes
            live[Live.ALLOCATOR_RETRIES] = memory.retries
            live[Live.RESERVED_BYTES] = memory.reserved_bytes
