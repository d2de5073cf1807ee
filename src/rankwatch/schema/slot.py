"""The layout of the slot: a memory-mapped file that one rank writes and its node's agent reads.

It is an array of doubles followed by a JSON text. The doubles are the live fields, the bytes of each kind of
collective, the sequence number of each process group, the seconds of each section, a ring buffer of step records, a
ring buffer of checks, and the rank's figures. Times are CLOCK_MONOTONIC.
"""

from typing import Final

from rankwatch.base.process import ProcessId
from rankwatch.base.records import Record
from rankwatch.schema.checks import RING_DOUBLES
from rankwatch.schema.collectives import COLLECTIVES
from rankwatch.schema.ending import Failure
from rankwatch.schema.figures import FigureArea
from rankwatch.schema.measurements import MEASUREMENTS, measurement_index
from rankwatch.schema.phases import OWN_PHASES, STEP_PHASES
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.settings import Settings

MAX_GROUPS = 64  # Megatron with every kind of parallelism puts a rank in about 30.
MAX_SECTIONS = 32  # Each section adds a Prometheus series for every rank.
MAX_RATES = 128  # Layer-wise decay on a 60-layer model makes about this many parameter groups.
RING_RECORDS = 512  # Enough for up to 5,000 steps a second at the agent's fastest polling.


class Live:
    """Indices of the live fields. Plain integers, since an enum costs the hot path a lookup."""

    PHASE: Final = 0  # Index into PHASES.
    OPERATION: Final = 1  # Index into OPERATIONS.
    MARK_AT: Final = 2  # When any hook last ran.
    STEP_AT: Final = 3  # When the last step ended on the host, or the probe started.
    STEPS: Final = 4  # Steps that the host has ended.
    PUBLISHED: Final = 5  # The newest step in the ring. On a GPU it lags STEPS.
    ENDING: Final = 6  # RUNNING, FINISHED or FAILED.
    INFO_VERSION: Final = 7  # Odd while the text is being written.
    INFO_BYTES: Final = 8
    ALLOCATED_BYTES: Final = 9
    RESERVED_BYTES: Final = 10
    PEAK_BYTES: Final = 11
    ALLOCATOR_RETRIES: Final = 12
    PAST_FIRST_EPOCH: Final = 13  # 1 once a loader that trains the model has run out or begun again.
    LEFT_AT: Final = 14  # When the script's main thread came to its end.
    SIZE: Final = 24


RUNNING, FINISHED, FAILED = 0, 1, 2


class Column:
    """Indices into a step record.

    Every column is a running total, so a record that is skipped or lost costs detail and never a count. The
    exceptions are `LEVEL_COLUMNS`.
    """

    STEP: Final = 0
    SECONDS: Final = 1
    TIMED_STEPS: Final = 2  # Steps whose phases are in the totals.
    MEASURED: Final = 3  # The first of `MEASUREMENTS`. Those that code refers to have a name below.
    SAMPLES: Final = MEASURED + measurement_index("samples")
    TOKENS: Final = MEASURED + measurement_index("tokens")
    ELEMENTS: Final = MEASURED + measurement_index("elements")
    GC_SECONDS: Final = MEASURED + measurement_index("gc_seconds")
    COMPILE_SECONDS: Final = MEASURED + measurement_index("compile_seconds")
    TRAINABLE_PARAMETERS: Final = MEASURED + measurement_index("trainable_parameters")
    BACKWARD_PASSES: Final = MEASURED + measurement_index("backward_passes")
    GRAPH_OPERATIONS: Final = MEASURED + measurement_index("graph_operations")
    INPUT_ELEMENTS: Final = MEASURED + measurement_index("input_elements")
    PHASES: Final = MEASURED + len(MEASUREMENTS)  # The first of `STEP_PHASES`. On a GPU, they are timed by its clock.
    # For each phase, the time in intervals that ended with the GPU waiting for the host. Zero without a GPU.
    HOST_BOUND: Final = PHASES + len(STEP_PHASES)
    # For each of `OWN_PHASES`, the host's time that the GPU's clock doesn't show, because the GPU was behind.
    HOST_AHEAD: Final = HOST_BOUND + len(STEP_PHASES)
    SIZE: Final = HOST_AHEAD + len(OWN_PHASES)


LEVEL_COLUMNS = [Column.MEASURED + index for index, each in enumerate(MEASUREMENTS) if each.is_level]


# A name for each column of a step record.
RECORD_NAMES = (
    "step",
    "seconds",
    "timed_steps",
    *(each.name for each in MEASUREMENTS),
    *(phase.value for phase in STEP_PHASES),
    *(f"{phase.value}.host_bound" for phase in STEP_PHASES),
    *(f"{phase.value}.host_ahead" for phase in OWN_PHASES),
)

COLLECTIVE_BYTES_AT = Live.SIZE
SEQUENCES_AT = COLLECTIVE_BYTES_AT + len(COLLECTIVES)
SECTIONS_AT = SEQUENCES_AT + MAX_GROUPS
RING_AT = SECTIONS_AT + MAX_SECTIONS
RECORD_DOUBLES = Column.SIZE + 1 + MAX_RATES  # The columns, the number of rates, and the rates.
CLOSING_AT = RING_AT + RING_RECORDS * RECORD_DOUBLES  # One more record, which includes the time after the last step.
CHECKS_AT = CLOSING_AT + RECORD_DOUBLES
FIGURES_AT = CHECKS_AT + RING_DOUBLES
INFO_OFFSET = 8 * (FIGURES_AT + FigureArea.SIZE)
MAX_INFO_BYTES = 64 * 1024
SLOT_BYTES = INFO_OFFSET + MAX_INFO_BYTES


def record_at(step: int) -> int:
    return RING_AT + step % RING_RECORDS * RECORD_DOUBLES


class Store(Record, kw_only=True):
    """How to reach the job's key-value store: over TCP, or as a file."""

    host: str | None = None
    port: int | None = None
    path: str | None = None
    key: str = "rankwatch/hub"


class Launch(Record, kw_only=True):
    """How a rank was launched. The agent reads this, and doesn't send it to the hub."""

    settings: Settings
    process: ProcessId
    launcher: ProcessId | None
    local_rank: int | None
    local_world_size: int | None
    store: Store | None
    script: str
    elastic: bool = False  # Nodes may come and go, and rank 0 may move.
    ends_by_kill: bool = False  # Its framework kills it once it is no longer needed, as Ray does.
    # Under RANKWATCH_AUTO, how long the hub's start may wait for a call of `init()` that changes the settings.
    init_wait_seconds: float = 0.0


class ExitNotice(Record, kw_only=True):
    """Why a rank seems to be exiting. Unless `fatal` is set, the rank may still carry on."""

    at: float
    failure: Failure | None = None
    fatal: bool = False
    asked_to_stop: bool = False
    handled_signal: int | None = None


class SlotInfo(Record):
    launch: Launch
    rank: RankInfo
    exit_notice: ExitNotice | None = None
