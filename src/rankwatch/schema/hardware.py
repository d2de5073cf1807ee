"""What is reported of a rank's memory over time, and the names of a GPU's clock events."""

from dataclasses import dataclass
from enum import Enum

from rankwatch.schema.message import Message

# nvmlClocksEventReason* in nvml.h.
CLOCK_EVENTS = {
    0x1: "idle",
    0x2: "applications_clocks",
    0x4: "power_cap",
    0x8: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}
# The clock events that are faults, with the words that a finding uses. The rest are routine.
SLOWED_BY = {
    "hardware_slowdown": "hardware slowdown",
    "software_thermal": "heat",
    "hardware_thermal": "heat",
    "power_brake": "power brake",
}
# nvmlDeviceGpuRecoveryAction_t in nvml.h: what the driver says that a GPU needs.
RECOVERY_ACTIONS = dict(
    enumerate(("none", "reset", "reboot", "drain_p2p", "drain_and_reset", "recover_imex", "bus_reset", "system_reboot"))
)


class Holder(str, Enum):
    TRAINER = "trainer"
    WORKERS = "workers"
    GPU = "gpu"


@dataclass(frozen=True, kw_only=True)
class Growth:
    """A steady rise in memory that is still going on."""

    bytes_per_second: float
    seconds: float
    readings: int
    first_step: int
    later_seconds: float = 0.0  # The part of `seconds` that came after the first epoch.


class GpuRoom(Message, frozen=True, kw_only=True):
    """What is left of a rank's GPU at the fullest point of a step. The allocator's cache counts as free."""

    available_bytes: int
    limit_bytes: int


class RankMemory(Message, frozen=True, kw_only=True):
    growth: tuple[tuple[Holder, Growth], ...] = ()
    gpu: GpuRoom | None = None
    readings: int = 0  # How many readings this agent has taken.
    recent_retries: int = 0  # Readings in the last two minutes at which the allocator had retried since the last.
