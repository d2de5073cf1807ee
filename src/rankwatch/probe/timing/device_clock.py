"""Times the phases on a GPU's clock, without ever waiting for the GPU.

Each switch of bucket records a pooled CUDA event on the compute stream. The host's other operations on its buckets are
queued behind those events, and replayed here once the events have completed.

Under CUDA_DEVICE_MAX_CONNECTIONS=1 no event is recorded while a collective is in flight, and that time is `overlap`.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from rankwatch.probe import cuda
from rankwatch.probe.slot import SlotWriter
from rankwatch.probe.timing.buckets import OVERLAP, STEP_PHASE_COUNT, WAIT
from rankwatch.probe.timing.in_flight import InFlight
from rankwatch.schema.phases import OWN_PHASES, PAUSE_PHASES, PHASES
from rankwatch.schema.rank import BlindSpot
from rankwatch.schema.slot import SECTIONS_AT, Column, Live

# A sharded 100-layer model records about 1,200 events a pass, and the host is at most a few passes ahead.
MAX_EVENTS = 8192
REUSE_AFTER_EVENTS = 512  # With this many made, completed events are read back before another one is made.
UNTIMED_OF_STEPS = 16  # It is reported if half of this many steps in a row are untimed.
MAX_QUEUED = 4 * MAX_EVENTS  # Past this, only the newest totals are kept. They are running totals, so none is lost.
CAUGHT_UP_SECONDS = 0.001  # A device this close behind the host is being kept waiting by it.
# The host's and the GPU's clocks drift apart by less, so the estimated lag decays by this share of time.
CLOCK_DRIFT = 1e-4
# Polls at exit, about a millisecond in all. An idle GPU completes the last event in that time, and a busy one isn't
# waited for.
CLOSING_READS = 500
MEMORY_EVERY_SECONDS = 1.0  # The allocator's statistics are a dict of some hundred entries, too costly for each step.
_OWN = [PHASES.index(phase) for phase in OWN_PHASES]
_PAUSES = [PHASES.index(phase) for phase in PAUSE_PHASES]


class DeviceClock:
    def __init__(
        self, index: int, slot: SlotWriter, seconds: Sequence[float], steps: int, report: Callable[[BlindSpot], None]
    ) -> None:
        """Take over from the host's clock, with its `seconds` so far. `report` is told of what can't be timed."""
        self.index = index
        self.stream = cuda.current_stream(index)
        self.started_at = monotonic()
        self.in_flight = InFlight() if cuda.has_single_queue() else None  # The hooks keep it up to date.
        self._slot, self._report = slot, report
        self._in_overlap = False  # Whether an event has been left out since the last one, for a collective in flight.
        self._marked_in_step = False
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
        self._host_ahead = [0.0] * len(seconds)
        self._host_phases = list(self._timed)
        self._recent_whole: deque[bool] = deque(maxlen=UNTIMED_OF_STEPS)
        self._spans_steps = False  # Whether the next interval began in a step that was untimed.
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
        if self.in_flight:
            if not self._in_overlap:
                self._in_overlap = True
                self._report(BlindSpot.SINGLE_QUEUE)
            return
        if self._in_overlap:
            self._in_overlap, bucket = False, OVERLAP
        self._marked_in_step = True
        if not self._pool and self._events_made >= REUSE_AFTER_EVENTS:
            self.read()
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
        self._later(self._open_section, self._in_overlap)

    def close_section(self, index: int) -> None:
        self._later(self._close_section, index, self._in_overlap)

    def publish(self, totals: list[float], rates: Sequence[Any], *, closing: bool) -> None:
        if self.in_flight is not None:
            self._end_overlap(self.in_flight)
        self._later(self._publish, totals, tuple(rates), closing)
        for _ in range(CLOSING_READS if closing else 1):
            self.read()
        if closing and (self._queue or self._overflowed):  # The device is still busy: keep the counts, untimed.
            self._lose_step()
            self._publish(totals, self._rates, closing)
        if closing or monotonic() - self._memory_at >= MEMORY_EVERY_SECONDS:
            self._read_memory()

    def read(self) -> None:
        """Replay the queue up to the first event that hasn't completed.

        Only the training thread may call this, or autograd's thread while the training thread waits for it.
        """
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
                return arguments[1] in (WAIT, OVERLAP)
        is_blocked = bucket == WAIT or self._slot.live[Live.OPERATION]
        return True if is_blocked or (self._in_overlap and not self.stream.query()) else None

    def _end_overlap(self, in_flight: InFlight) -> None:
        """At a step's end, record the event that was left out. An overlap that goes on counts in the next step."""
        in_flight.end_step()
        if in_flight and not cuda.is_capturing():
            # An event without timing holds nothing up. It shows when the GPU has finished the step.
            event = cuda.new_event(timing=False)
            event.record(self.stream)
            self._queue.append((event, self._end_step_in_overlap, (self._marked_in_step, OVERLAP)))
        elif self._in_overlap:
            self.mark(OVERLAP, monotonic())
        self._marked_in_step = False

    def _end_step_in_overlap(self, was_marked: bool, _bucket: int) -> None:
        if not was_marked:
            self._whole, self._spans_steps = False, True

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
            host_seconds = marked_at - self._marked_at
            # If the GPU hadn't begun the interval when the host ended it, the host can't have synchronised in it.
            if self._lag > host_seconds > seconds:
                self._host_ahead[bucket] += host_seconds - seconds
            self._lag = max(self._lag + seconds - host_seconds * (1 + CLOCK_DRIFT), 0.0)
            if self._lag < CAUGHT_UP_SECONDS:
                self._host_bound[bucket] += seconds
            self._pool.append(self._last_event)
        if self._spans_steps:
            self._whole = self._spans_steps = False
        self._last_event, self._marked_at = event, marked_at

    def _lose_step(self) -> None:
        self._whole = False

    def _move(self, source: int, target: int) -> None:
        for seconds in (self._seconds, self._host_bound, self._host_ahead):
            seconds[target] += seconds[source]
            seconds[source] = 0.0

    def _open_section(self, in_overlap: bool) -> None:
        self._sections.append(math.nan if in_overlap else self._elapsed)

    def _close_section(self, index: int, in_overlap: bool) -> None:
        """Add a section's time, unless one of its ends had no event."""
        if self._sections and not math.isnan(opened_at := self._sections.pop()) and not in_overlap:
            self._slot.live[SECTIONS_AT + index] += self._elapsed - opened_at

    def _restore_pauses(self, host_phases: Sequence[float]) -> None:
        """Move a pause out of the overlap that it fell in, by the host's clock, or the step would pass for slow."""
        seconds, timed = self._seconds, self._timed
        for pause in _PAUSES:
            missing = host_phases[pause] - self._host_phases[pause] - (seconds[pause] - timed[pause])
            moved = max(min(missing, seconds[OVERLAP] - timed[OVERLAP]), 0.0)
            seconds[pause] += moved
            seconds[OVERLAP] -= moved
        self._host_phases = list(host_phases)

    def _publish(self, totals: list[float], rates: Sequence[Any], closing: bool) -> None:
        step, host_seconds = int(totals[Column.STEP]), totals[Column.SECONDS]
        if self.in_flight is not None:
            self._restore_pauses(totals[Column.PHASES : Column.HOST_BOUND])
        self._recent_whole.append(self._whole)
        if not self._whole and 2 * self._recent_whole.count(False) >= UNTIMED_OF_STEPS:
            self._report(BlindSpot.UNTIMED_STEPS)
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
        totals += [self._host_ahead[bucket] for bucket in _OWN]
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
