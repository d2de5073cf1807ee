"""The rank's one timeline, on the host's clock and, once there is a GPU, on the device's too.

Torch's work evicts this code from the CPU's caches between any two calls, so each bytecode on a step's path costs some
30 ns. That is why the usual cases are written out, here and in the hooks.
"""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from rankwatch.probe.slot import SlotWriter
from rankwatch.probe.timing import buckets
from rankwatch.probe.timing.buckets import GAP, STEP_PHASE_COUNT
from rankwatch.probe.timing.device_clock import DeviceClock
from rankwatch.schema.slot import SECTIONS_AT, Column, Live

# Stores to the slot are a third of the probe's cost. So steps this brief are all timed and counted, but only one
# in BRIEF_STRIDE is written out, which is no fewer than the agent would forward.
BRIEF_SECONDS, BRIEF_STRIDE = 0.001, 16
PAUSED_SECONDS = 0.05

_PHASE, _MARK_AT, _STEP_AT, _STEPS = Live.PHASE, Live.MARK_AT, Live.STEP_AT, Live.STEPS
SAMPLES, TOKENS, ELEMENTS, GC_SECONDS, COMPILE_SECONDS = range(5)  # Of `Clock.counts`, in the order of `Column`.
_AS_FLOAT = tuple(map(float, range(buckets.COUNT)))


class Clock:
    __slots__ = ("_brief", "_rates", "_step_at", "at", "bucket", "counts", "device", "owed", "seconds", "shown", "slot")

    def __init__(self, slot: SlotWriter) -> None:
        self.slot = slot
        self.device: DeviceClock | None = None
        self.bucket = self.shown = buckets.STARTUP
        self.at = self._step_at = monotonic()
        self._brief = False
        self.owed = 0  # The last step, if it has not been written.
        self._rates: Sequence[float] = ()
        self.seconds = [0.0] * buckets.COUNT
        self.counts = [0.0] * (Column.PHASES - Column.SAMPLES)
        slot.live[_PHASE] = self.shown
        slot.live[_MARK_AT] = slot.live[_STEP_AT] = self.at

    def use(self, device: DeviceClock) -> None:
        self.catch_up()
        self.device, self.owed = device, 0

    def switch(self, bucket: int, shown: int) -> None:
        """Charge the time since the last switch, and start to fill another bucket."""
        now = monotonic()
        if not self._brief:
            if self.device is not None:
                self.device.mark(self.bucket)
            live = self.slot.live
            live[_PHASE] = _AS_FLOAT[shown]
            live[_MARK_AT] = now
        self.seconds[self.bucket] += now - self.at
        self.at = now
        self.bucket = bucket
        self.shown = shown

    def end_gap(self, bucket: int, shown: int, gap_was: int) -> None:
        """Switch, and settle what the time with no batch in hand was."""
        now = monotonic()  # Before the test, since the supervisor's thread may run during any call.
        if self._brief and not self.seconds[GAP]:
            self.seconds[gap_was if self.bucket == GAP else self.bucket] += now - self.at
            self.at = now
            self.bucket = bucket
            self.shown = shown
        else:
            self.switch(bucket, shown)
            self.move(GAP, gap_was)

    def move(self, source: int, target: int) -> None:
        """Give what a bucket has been charged to another."""
        seconds = self.seconds
        if seconds[source] > 0.0:
            seconds[target] += seconds[source]
            seconds[source] = 0.0
            if self.device is not None:
                self.device.move(source, target)

    def open_section(self) -> float:
        self.switch(self.bucket, self.shown)
        if self.device is not None:
            self.device.open_section()
        return self.at

    def close_section(self, index: int, opened_at: float) -> None:
        self.switch(self.bucket, self.shown)
        if self.device is not None and opened_at >= self.device.started_at:
            self.device.close_section(index)
        else:
            self.slot.live[SECTIONS_AT + index] += self.at - opened_at

    def catch_up(self) -> None:
        """Write what brief steps have left unwritten. The supervisor's thread calls it when the loop has paused.

        The owed step gets the time that the next has used so far, since to copy the totals in every step would show.
        """
        self._brief = False
        live = self.slot.live
        live[_PHASE], live[_MARK_AT] = self.shown, self.at
        if (owed := self.owed) > live[_STEPS]:
            live[_STEPS] = owed
            self.slot.write_host_record(owed, self.counts, self.seconds, self._rates, closing=False)

    def catch_up_if_paused(self) -> None:
        if self._brief and monotonic() - self.at > PAUSED_SECONDS:
            self.catch_up()

    def publish(self, step: int, rates: Sequence[Any], closing: bool = False) -> None:
        """Write the totals as of the last switch: now, or when the device has got that far."""
        self._brief = self.at - self._step_at < BRIEF_SECONDS and self.device is None and step > 1 and not closing
        self._step_at = self.at
        if self._brief and step % BRIEF_STRIDE:
            self.owed, self._rates = step, rates
            return
        self.owed = 0
        live = self.slot.live
        live[_PHASE], live[_MARK_AT] = self.shown, self.at
        if not closing:
            live[_STEP_AT], live[_STEPS] = self.at, step
        if self.device is None:
            self.slot.write_host_record(step, self.counts, self.seconds, rates, closing)
        else:
            host = self.seconds[:STEP_PHASE_COUNT]
            totals = [step, sum(host), step, *self.counts, *host]
            self.device.publish(totals, rates, closing=closing)
