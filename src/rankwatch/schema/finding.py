"""A finding: one fault, from when it opens until it resolves."""

from collections.abc import Iterable
from dataclasses import field
from enum import Enum
from typing import Any

from rankwatch.base.frames import Frame
from rankwatch.base.records import Record
from rankwatch.schema.phases import Phase


class Severity(str, Enum):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"


class Kind(str, Enum):
    """Findings that open at the same moment are printed in this order."""

    HANG = "hang"
    STALL = "stall"
    RANK_LOST = "rank_lost"
    NODE_LOST = "node_lost"
    LR_MISMATCH = "lr_mismatch"
    NONFINITE = "nonfinite"
    NOT_LEARNING = "not_learning"
    STEP_MISMATCH = "step_mismatch"
    WEIGHT_DIVERGENCE = "weight_divergence"
    THROUGHPUT_MISMATCH = "throughput_mismatch"
    DUPLICATE_DATA = "duplicate_data"
    REPEATED_EPOCH = "repeated_epoch"
    RESUME_MISMATCH = "resume_mismatch"
    NOT_MEASURING = "not_measuring"
    STRAGGLER = "straggler"
    SLOW_LINK = "slow_link"
    SLOWDOWN = "slowdown"
    IMBALANCE = "imbalance"
    INPUT_BOUND = "input_bound"
    SETUP_MISMATCH = "setup_mismatch"
    MEMORY_LEAK = "memory_leak"
    MEMORY_PRESSURE = "memory_pressure"
    GPU_THROTTLED = "gpu_throttled"
    GPU_SHARED = "gpu_shared"
    GPU_FAULT = "gpu_fault"
    DESCRIPTOR_LEAK = "descriptor_leak"
    WORK_CHANGED = "work_changed"


class State(str, Enum):
    OPEN = "open"
    RESOLVED = "resolved"


class Place(Record):
    """Where a culprit ran when it was first named. These are a finding's labels, so they never change."""

    rank: int
    node: str | None
    gpu: int | None


class Finding(Record, kw_only=True):
    """One fault. A detector describes it, and the hub adds the id, the state, the times and the places."""

    id: str = ""
    kind: Kind
    severity: Severity
    state: State = State.OPEN
    ranks: tuple[int, ...] = ()
    nodes: tuple[str, ...] = ()
    phase: Phase | None = None
    cause: str | None = None
    step: int | None = None
    where: Frame | None = None
    slowdown_ratio: float | None = None
    opened_at: float = 0.0
    resolved_at: float | None = None
    summary: str
    advice: str
    details: tuple[tuple[str, str], ...] = ()  # Labelled lines below the summary, such as ("culprit", "…").
    places: tuple[Place, ...] = ()
    evidence: dict[str, Any] = field(default_factory=dict)


def first_of(kind: Kind, findings: Iterable[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.kind is kind), None)
