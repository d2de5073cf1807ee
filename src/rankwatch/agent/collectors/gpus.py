"""Reads each GPU on its own threads, since an NVML call can hang on a faulty GPU."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from rankwatch.agent.collectors import nvml
from rankwatch.schema.hardware import SLOWED_BY
from rankwatch.schema.report import GpuReading

READ_EVERY_SECONDS = 1.0  # NVML's own sampling period is between a sixth of a second and one second.
STALE_SECONDS = 5.0  # A GPU that has missed five readings has stopped answering.
XID_PAUSE_SECONDS = 0.1  # Waiting for an event on a lost GPU returns at once, so this pause prevents a busy loop.
RECENT_READINGS = 10  # Throttling is judged over this many readings, since a hot GPU goes in and out of it.
# How many recent readings must show throttling. One means nothing, since NVML may report a hardware slowdown during any
# change of clock.
SLOWED_READINGS = 3


@dataclass(frozen=True)
class Cards:
    """The latest reading of each GPU on the node, and why there is none if NVML fails."""

    readings: tuple[GpuReading, ...] = ()
    indices: dict[str, int] = field(default_factory=dict)  # By bare UUID. A MIG instance has its parent's index.
    problem: str | None = None

    def index_of(self, gpu: str | None) -> int | None:
        """NVML's index, from an index or a UUID in torch's form or NVML's."""
        if gpu is None:
            return None
        if gpu.isdecimal():
            return int(gpu) if int(gpu) in self.indices.values() else None
        return self.indices.get(_bare(gpu))

    def reading(self, index: int | None) -> GpuReading | None:
        return next((reading for reading in self.readings if reading.index == index), None)


def wanted_by(gpus: tuple[str, ...], local_rank: int) -> str | None:
    """The GPU that `RANKWATCH_GPUS` gives to a local rank, or None if it lists too few."""
    return gpus[local_rank] if local_rank < len(gpus) else None


def indices_of(devices: Iterable[nvml.Device]) -> dict[str, int]:
    """The `indices` of `Cards`."""
    return {_bare(uuid): device.index for device in devices for uuid in (device.uuid, *device.instances)}


class GpuWatch:
    def __init__(self) -> None:
        self._started_at = time.monotonic()
        self._cards: list[_Card] | None = None
        self._problem: str | None = None
        threading.Thread(target=self._start, daemon=True).start()

    def latest(self) -> Cards:
        now = time.monotonic()
        devices = [(card, card.device) for card in self._cards or () if card.device]
        readings = tuple(card.latest(device, now) for card, device in devices)
        indices = indices_of(device for _, device in devices)
        problem = self._problem
        if self._cards is not None and all(card.refused for card in self._cards):
            problem = "NVML lists no GPU"
        elif now - self._started_at > STALE_SECONDS and all(reading.silent_seconds for reading in readings):
            problem = problem or "NVML has stopped answering"
        return Cards(readings, indices, problem)

    def _start(self) -> None:
        try:
            self._cards = [_Card(index) for index in range(nvml.start())]
        except nvml.Unavailable as error:
            self._problem = str(error)


class CardHistory:
    """Adds to each reading of a GPU how long it has been throttled, and its ECC errors since the job began."""

    def __init__(self) -> None:
        self._reasons: deque[set[str]] = deque(maxlen=RECENT_READINGS)
        self._slowed_since: float | None = None
        self._uncorrected: int | None = None
        self._new_uncorrected = 0

    def extend(self, reading: GpuReading, now: float) -> GpuReading:
        self._reasons.append({SLOWED_BY[event] for event in reading.clock_events or () if event in SLOWED_BY})
        slowed = sum(map(bool, self._reasons))
        if slowed < SLOWED_READINGS:
            self._slowed_since = None
        elif self._slowed_since is None:
            self._slowed_since = now
        # The driver's count includes earlier jobs' errors.
        if (count := dict(reading.ecc_errors).get("uncorrected")) is not None:
            self._new_uncorrected += 0 if self._uncorrected is None else max(count - self._uncorrected, 0)
            self._uncorrected = count
        lately = self._reasons[-1] or slowed >= SLOWED_READINGS
        return replace(
            reading,
            slowed_by=tuple(sorted(set().union(*self._reasons))) if lately else (),
            slowed_seconds=0.0 if self._slowed_since is None else now - self._slowed_since,
            new_uncorrected_errors=self._new_uncorrected,
        )


class _Card:
    def __init__(self, index: int) -> None:
        self.device: nvml.Device | None = None
        self.refused = False
        self._latest: tuple[float, GpuReading | None] = time.monotonic(), None
        self._xids: dict[int, int] = {}
        threading.Thread(target=self._watch, args=(index,), daemon=True).start()

    def latest(self, device: nvml.Device, now: float) -> GpuReading:
        """The last reading, without its figures if it is stale. Xid errors stay, since they may explain the silence."""
        read_at, reading = self._latest
        if now - read_at > STALE_SECONDS:
            reading = replace(device.identity, silent_seconds=math.ceil(now - read_at))
        return replace(reading or device.identity, xids=tuple(sorted(self._xids.items())))

    def _watch(self, index: int) -> None:
        self.device = device = nvml.open_device(index)
        if device is None:
            self.refused = True
            return
        threading.Thread(target=self._count_xids, args=(device,), daemon=True).start()
        history = CardHistory()
        while True:
            reading = history.extend(device.read(), time.monotonic())
            self._latest = time.monotonic(), reading
            time.sleep(READ_EVERY_SECONDS)

    def _count_xids(self, device: nvml.Device) -> None:
        events = device.subscribe()
        while events is not None:
            if (xid := nvml.next_xid(events)) is None:
                time.sleep(XID_PAUSE_SECONDS)
            else:
                self._xids = self._xids | {xid: self._xids.get(xid, 0) + 1}  # A copy, as another thread reads it.


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")
