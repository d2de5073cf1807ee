"""Reads the GPUs through NVML, on a thread, since a call can hang on a sick one."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pynvml

from rankwatch.schema.report import GpuReading

T = TypeVar("T")
READ_EVERY_SECONDS = 1.0  # NVML's own sampling period is between a sixth of a second and one second.
STALE_SECONDS = 5.0
# nvmlClocksEventReason* in nvml.h.
_SLOWED_BY = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


@dataclass(frozen=True)
class Cards:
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


def wanted_by(gpus: tuple[str, ...], local_rank: int) -> str | None:
    """A local rank's entry in `RANKWATCH_GPUS`."""
    return gpus[local_rank] if local_rank < len(gpus) else None


class GpuWatch:
    def __init__(self) -> None:
        self._latest = time.monotonic(), Cards()
        threading.Thread(target=self._watch, daemon=True).start()

    def latest(self) -> Cards:
        read_at, cards = self._latest
        if cards.problem is None and time.monotonic() - read_at > STALE_SECONDS:
            return Cards(indices=cards.indices, problem="NVML has stopped answering")
        return cards

    def _watch(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            missing = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
            self._latest = 0.0, Cards(problem="there is no NVIDIA driver" if missing else f"NVML says: {error}")
            return
        devices = [device for index in range(count) if (device := _ask(_Device, index))]
        indices = {_bare(uuid): device.index for device in devices for uuid in (device.uuid, *device.instances())}
        problem = None if devices else "NVML lists no GPU"
        while True:
            readings = tuple(device.read() for device in devices)
            self._latest = time.monotonic(), Cards(readings, indices, problem)
            time.sleep(READ_EVERY_SECONDS)


class _Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(self._handle)
        self._name = self._get("nvmlDeviceGetName")

    def instances(self) -> list[str]:
        """The UUIDs of the card's MIG instances."""
        slots = range(self._get("nvmlDeviceGetMaxMigDeviceCount") or 0)
        handles = [self._get("nvmlDeviceGetMigDeviceHandleByIndex", slot) for slot in slots]
        return [uuid for handle in handles if handle and (uuid := _ask(pynvml.nvmlDeviceGetUUID, handle))]

    def read(self) -> GpuReading:
        # Version 1 counts what the driver reserves as used, unlike nvidia-smi.
        memory = self._get("nvmlDeviceGetMemoryInfo", pynvml.nvmlMemory_v2) or self._get("nvmlDeviceGetMemoryInfo")
        utilization = self._get("nvmlDeviceGetUtilizationRates")
        milliwatts = self._get("nvmlDeviceGetPowerUsage")
        megahertz = self._get("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM)
        celsius = self._get("nvmlDeviceGetTemperatureV", pynvml.NVML_TEMPERATURE_GPU)
        if celsius is None:
            celsius = self._get("nvmlDeviceGetTemperature", pynvml.NVML_TEMPERATURE_GPU)
        reasons = self._get("nvmlDeviceGetCurrentClocksEventReasons")
        if reasons is None:
            reasons = self._get("nvmlDeviceGetCurrentClocksThrottleReasons") or 0
        return GpuReading(
            index=self.index,
            uuid=self.uuid,
            name=self._name,
            utilization_ratio=None if utilization is None else utilization.gpu / 100,
            memory_used_bytes=None if memory is None else memory.used,
            memory_total_bytes=None if memory is None else memory.total,
            power_watts=None if milliwatts is None else milliwatts / 1e3,
            temperature_celsius=None if celsius is None else float(celsius),
            sm_clock_hertz=None if megahertz is None else megahertz * 1e6,
            slowed_by=tuple(sorted({name for bit, name in _SLOWED_BY.items() if reasons & bit})),
        )

    def _get(self, name: str, *arguments: Any) -> Any:
        """None if the binding, the driver or the card lacks it."""
        function = getattr(pynvml, name, None)
        return _ask(function, self._handle, *arguments) if function else None


def _ask(function: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")
