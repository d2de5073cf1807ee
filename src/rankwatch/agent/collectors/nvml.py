"""Makes every call to NVML, and hides the differences between its versions. Any call may hang on a faulty GPU."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import pynvml

from rankwatch.schema.hardware import CLOCK_EVENTS, RECOVERY_ACTIONS
from rankwatch.schema.report import GpuReading

T = TypeVar("T")
XID_WAIT_MILLISECONDS = 1000  # An event ends the wait at once, so this only sets how often an idle thread wakes.
_ALL_LINKS = 0xFFFFFFFF
_NVLINK_FIELDS = (pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX)
_RECOVERY_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older releases of the binding don't define.
_GPM_METRICS = (pynvml.NVML_GPM_METRIC_SM_UTIL, pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL)
_ECC_TYPES = {
    "corrected": pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
    "uncorrected": pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
}
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# The member of nvmlValue_t for each nvmlValueType_t.
_VALUE_MEMBERS = dict(enumerate(("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal")))


class Unavailable(Exception):
    """NVML can't be used. The message is a reason that follows "No GPU readings, as"."""


def start() -> int:
    """Initialize NVML, and return the number of GPUs."""
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        missing = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        raise Unavailable("there is no NVIDIA driver" if missing else f"NVML says: {error}") from error


def open_device(index: int) -> "Device | None":
    """The GPU with this index, or None if this process may not use it."""
    return _ask(Device, index)


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(self._handle)
        self._lost = False
        self._gpm_samples: list[Any] | None = None
        self._gpm_primed = False
        slots = range(self._get("nvmlDeviceGetMaxMigDeviceCount") or 0)
        handles = [self._get("nvmlDeviceGetMigDeviceHandleByIndex", slot) for slot in slots]
        self.instances = [uuid for handle in handles if handle and (uuid := _ask(pynvml.nvmlDeviceGetUUID, handle))]
        self.identity = GpuReading(
            index=index,
            uuid=self.uuid,
            name=self._get("nvmlDeviceGetName"),
            driver=_ask(pynvml.nvmlSystemGetDriverVersion),
            mig=bool(self.instances),
        )

    def read(self) -> GpuReading:
        self._lost = False
        # Version 1 counts what the driver reserves as used, unlike nvidia-smi.
        memory = self._get("nvmlDeviceGetMemoryInfo", pynvml.nvmlMemory_v2) or self._get("nvmlDeviceGetMemoryInfo")
        utilization = self._get("nvmlDeviceGetUtilizationRates")
        celsius = self._get("nvmlDeviceGetTemperatureV", pynvml.NVML_TEMPERATURE_GPU)
        if celsius is None:
            celsius = self._get("nvmlDeviceGetTemperature", pynvml.NVML_TEMPERATURE_GPU)
        bits = self._get("nvmlDeviceGetCurrentClocksEventReasons")
        if bits is None:
            bits = self._get("nvmlDeviceGetCurrentClocksThrottleReasons")
        ecc = {
            name: self._get("nvmlDeviceGetTotalEccErrors", code, pynvml.NVML_VOLATILE_ECC)
            for name, code in _ECC_TYPES.items()
        }
        rows = self._get("nvmlDeviceGetRemappedRows") or ()
        # On an old driver, the name without a version raises an error that is no NVMLError.
        processes = self._get("nvmlDeviceGetComputeRunningProcesses_v3") or ()
        sent, received = (None if kib is None else kib * 1024 for kib in self._fields(_NVLINK_FIELDS, _ALL_LINKS))
        (recovery,) = self._fields([_RECOVERY_FIELD])
        sm_active, tensor_active = self._activity()
        return GpuReading(
            index=self.index,
            uuid=self.uuid,
            name=self.identity.name,
            driver=self.identity.driver,
            mig=self.identity.mig,
            utilization_ratio=None if utilization is None else utilization.gpu / 100,
            memory_used_bytes=None if memory is None else memory.used,
            memory_total_bytes=None if memory is None else memory.total,
            memory_driver_bytes=getattr(memory, "reserved", 0),
            power_watts=_thousandths(self._get("nvmlDeviceGetPowerUsage")),
            power_limit_watts=_thousandths(self._get("nvmlDeviceGetEnforcedPowerLimit")),
            energy_joules=_thousandths(self._get("nvmlDeviceGetTotalEnergyConsumption")),
            temperature_celsius=None if celsius is None else float(celsius),
            sm_clock_hertz=_hertz(self._get("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM)),
            max_sm_clock_hertz=_hertz(self._get("nvmlDeviceGetMaxClockInfo", pynvml.NVML_CLOCK_SM)),
            clock_events=None if bits is None else tuple(name for bit, name in CLOCK_EVENTS.items() if bits & bit),
            ecc_errors=tuple((name, count) for name, count in ecc.items() if count is not None),
            remapped_rows=tuple(zip(("correctable", "uncorrectable"), rows, strict=False)),
            pcie_generation=self._get("nvmlDeviceGetCurrPcieLinkGeneration"),
            pcie_width=self._get("nvmlDeviceGetCurrPcieLinkWidth"),
            pcie_replays=self._get("nvmlDeviceGetPcieReplayCounter"),
            nvlink_sent_bytes=sent,
            nvlink_received_bytes=received,
            sm_active_ratio=sm_active,
            tensor_active_ratio=tensor_active,
            pids=tuple(process.pid for process in processes),
            lost=self._lost,
            recovery_action=None if recovery is None else RECOVERY_ACTIONS.get(recovery),
        )

    def subscribe(self) -> Any:
        """An NVML event set that receives this GPU's future Xid errors, or None if that is unsupported."""
        events = _ask(pynvml.nvmlEventSetCreate)
        try:
            if events is not None:
                pynvml.nvmlDeviceRegisterEvents(self._handle, pynvml.nvmlEventTypeXidCriticalError, events)
        except pynvml.NVMLError:
            return None
        return events

    def _fields(self, fields: Sequence[int], scope: int = 0) -> list[int | None]:
        values = self._get("nvmlDeviceGetFieldValues", [(field, scope) for field in fields])
        if values is None:
            return [None] * len(fields)
        return [
            int(getattr(value.value, _VALUE_MEMBERS[value.valueType]))
            if value.nvmlReturn == pynvml.NVML_SUCCESS and value.valueType in _VALUE_MEMBERS
            else None
            for value in values
        ]

    def _activity(self) -> list[float | None]:
        """The share of time that the SMs and the tensor cores were busy since the last call, over 100 ms ago."""
        if self._gpm_samples is None:
            support = self._get("nvmlGpmQueryDeviceSupport")
            wanted = 2 if support is not None and support.isSupportedDevice else 0
            self._gpm_samples = [sample for _ in range(wanted) if (sample := _ask(pynvml.nvmlGpmSampleAlloc))]
        if len(self._gpm_samples) < 2:
            return [None, None]
        self._gpm_samples.reverse()
        primed, self._gpm_primed = self._gpm_primed, self._get("nvmlGpmSampleGet", self._gpm_samples[1]) is not None
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_GPM_METRICS)
        request.sample1, request.sample2 = self._gpm_samples
        metrics = request.metrics[: len(_GPM_METRICS)]
        for metric, number in zip(metrics, _GPM_METRICS, strict=True):
            metric.metricId = number
        if not (primed and self._gpm_primed and _ask(pynvml.nvmlGpmMetricsGet, request)):
            return [None, None]
        # The comparison also leaves out a NaN.
        return [
            min(metric.value / 100, 1.0) if metric.nvmlReturn == pynvml.NVML_SUCCESS and metric.value >= 0 else None
            for metric in metrics
        ]

    def _get(self, name: str, *arguments: Any) -> Any:
        """Call an NVML function on this GPU. Returns None if the binding, the driver or the GPU lacks it."""
        function = getattr(pynvml, name, None)
        try:
            return function(self._handle, *arguments) if function else None
        except pynvml.NVMLError as error:
            self._lost |= error.value in _LOST
            return None


def next_xid(events: Any) -> int | None:
    """The next Xid error's code, or None if none comes within `XID_WAIT_MILLISECONDS`."""
    event = _ask(pynvml.nvmlEventSetWait_v2, events, XID_WAIT_MILLISECONDS)
    return int(event.eventData) if event and event.eventType == pynvml.nvmlEventTypeXidCriticalError else None


def _ask(function: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def _thousandths(value: int | None) -> float | None:
    return None if value is None else value / 1e3


def _hertz(megahertz: int | None) -> float | None:
    return None if megahertz is None else megahertz * 1e6
