"""Charges the rank's time to buckets: on the host's clock and, once there is a GPU, on the device's too."""

from collections.abc import Callable, Sequence
from functools import cache
from struct import Struct
from time import monotonic
from typing import Any

from rankwatch.probe import native
from rankwatch.probe.slot import SlotWriter
from rankwatch.probe.timing import buckets
from rankwatch.probe.timing.buckets import DATA, GAP, OTHER, STARTUP, STEP_PHASE_COUNT
from rankwatch.probe.timing.device_clock import DeviceClock
from rankwatch.schema.measurements import MEASUREMENTS, measurement_index
from rankwatch.schema.slot import CLOSING_AT, SECTIONS_AT, Column, Live, record_at

# Indices into `Clock.counts`.
SAMPLES = measurement_index("samples")
TOKENS = measurement_index("tokens")
ELEMENTS = measurement_index("elements")
GC_SECONDS = measurement_index("gc_seconds")
COMPILE_SECONDS = measurement_index("compile_seconds")
_RUNTIME_IN = {DATA: measurement_index("runtime_in_data_seconds"), OTHER: measurement_index("runtime_in_other_seconds")}
_NO_HOST_BOUND = (0.0,) * (Column.SIZE - Column.HOST_BOUND)  # Only the device's clock can fill these columns.


class Clock(native.ClockFields):
    def __init__(self, slot: SlotWriter) -> None:
        self.slot = slot
        self.now = monotonic  # The C extension reads the time through this.
        self.reset()

    def reset(self) -> None:
        """Start in `startup`, with no time and no steps."""
        slot = self.slot
        slot.live[Live.STEPS] = slot.live[Live.PUBLISHED] = 0
        self.device: DeviceClock | None = None
        self.bucket = self.shown = STARTUP
        self.at = monotonic()  # The time of the last switch, plus any waits that have been charged since.
        totals = memoryview(bytearray(8 * (buckets.COUNT + len(MEASUREMENTS)))).cast("d")
        self.seconds, self.counts = totals[: buckets.COUNT], totals[buckets.COUNT :]
        slot.live[Live.PHASE] = self.shown
        slot.live[Live.MARK_AT] = slot.live[Live.STEP_AT] = self.at

    def switch(self, bucket: int, shown: int) -> None:
        """Charge the time since the last switch to the current bucket, then fill `bucket` and show phase `shown`."""
        now = monotonic()
        if self.device is not None:
            self.device.mark(self.bucket, now)
        live = self.slot.live
        live[Live.PHASE] = shown
        live[Live.MARK_AT] = now
        self.seconds[self.bucket] += now - self.at
        self.at = now
        self.bucket = bucket
        self.shown = shown

    def since_switch(self) -> float:
        return monotonic() - self.at

    def end_gap(self, bucket: int, shown: int, gap_was: int) -> None:
        """Switch, and give the time that passed with no current batch to the phase `gap_was`."""
        if self.bucket == STARTUP:  # The first step begins here, and these times must be a part of it.
            self.counts[GC_SECONDS] = self.counts[COMPILE_SECONDS] = 0.0
        self.switch(bucket, shown)
        self.move(GAP, gap_was)

    def move(self, source: int, target: int) -> None:
        """Move all the time in one bucket to another."""
        seconds = self.seconds
        if seconds[source] > 0.0:
            seconds[target] += seconds[source]
            seconds[source] = 0.0
            if self.device is not None:
                self.device.move(source, target)

    def count_runtime(self, measurement: int, seconds: float) -> None:
        """Count time in the garbage collector or the compiler, and whether it was in `data` or `other`."""
        self.counts[measurement] += seconds
        if self.shown in _RUNTIME_IN:
            self.counts[_RUNTIME_IN[self.shown]] += seconds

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

    def publish(self, step: int, rates: Sequence[Any], closing: bool = False) -> None:
        """Write the totals as of the last switch: at once, or when the device has got that far."""
        live, phases = self.slot.live, self.seconds[:STEP_PHASE_COUNT]
        if not closing:
            live[Live.STEP_AT], live[Live.STEPS] = self.at, step
        if self.device is not None:
            self.device.publish(
                [step, sum(phases), step, *self.counts, *phases, *_NO_HOST_BOUND], rates, closing=closing
            )
            return
        at = CLOSING_AT if closing else record_at(step)
        _host_record(len(rates))(live, 8 * at, step, sum(phases), step, *self.counts, *phases, len(rates), *rates)
        if not closing:
            live[Live.PUBLISHED] = step


@cache
def _host_record(rates: int) -> Callable[..., None]:
    """Packs a step record with this many rates. It takes no values for the GPU's columns, and writes zeros there."""
    return Struct(f"{Column.HOST_BOUND}d{8 * len(_NO_HOST_BOUND)}x{1 + rates}d").pack_into
