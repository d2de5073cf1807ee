"""The records of a run's history. A run has one folder for each launch, and a launch has one or more attempts.

Times are Unix times.
"""

from dataclasses import dataclass, field
from enum import Enum

from rankwatch.schema.checkpoints import Checkpoint, Start
from rankwatch.schema.hub_files import NamedBy
from rankwatch.schema.status import Outcome

RUNNING = "running"  # A run's outcome is this, or a value of `Outcome`.


class Lost(str, Enum):
    """What a run's time was lost to."""

    STARTUP = "startup"
    REDONE = "redone"
    STOPPED = "stopped"
    CHECKPOINT = "checkpoint"
    WAITING = "waiting"


@dataclass(frozen=True, kw_only=True)
class SlurmStep:
    job: str
    step: str | None = None
    restarts: int = 0


@dataclass(frozen=True, kw_only=True)
class LaunchRecord:
    """The content of launch.json."""

    user: str | None = None
    command: str | None = None
    commit: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    nodes: tuple[str, ...] = ()
    script: str = ""
    arguments: str = ""
    launched_at: float | None = None
    named_by: str = NamedBy.USER.value
    slurm: SlurmStep | None = None


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where in an earlier attempt this one went on from."""

    attempt: str | None = None  # That attempt's id. None if this one started from the beginning.
    step: int = 0  # As that attempt counted its steps.
    at: float | None = None  # When it saved the checkpoint, if the save was seen.
    later_checkpoint_seconds: float = 0.0  # What it spent on saving from then on.


@dataclass(frozen=True, kw_only=True)
class AttemptRecord:
    id: str
    started_at: float
    ended_at: float  # Or when it was last seen.
    outcome: Outcome  # Until `has_ended`, this is what to call it if nothing more is heard.
    has_ended: bool = False
    world_size: int = 0
    steps: int = 0
    first_step_at: float | None = None  # When its first step ended.
    trained_until: float | None = None  # When its last step ended, or the checkpoint after that.
    # These three are parts of the time between the two above.
    checkpoint_seconds: float = 0.0
    waiting_seconds: float = 0.0
    hung_seconds: float = 0.0
    first_step_waiting_seconds: float = 0.0  # A restarted hub needs it to go on counting.
    save_seconds: float | None = None  # The cost of a typical checkpoint.
    save_every_seconds: float | None = None
    origin: Origin | None = None  # None for a first attempt, and if it is unknown.


@dataclass(frozen=True, kw_only=True)
class SavedAttempts:
    """The content of attempts.json."""

    updated_at: float
    # The hub locks its folder while it runs. This is its machine's boot id, if it could take the lock.
    locked_on: str | None = None
    attempts: tuple[AttemptRecord, ...] = ()


@dataclass(frozen=True, kw_only=True)
class AttemptCheckpoints:
    """One attempt's start and checkpoints. checkpoints.json holds these by the attempt's id."""

    process_started_at: float  # Of rank 0, to which a checkpoint's `age_seconds` is added.
    start: Start
    checkpoints: tuple[Checkpoint, ...] = ()
    losses: dict[int, tuple[float, ...]] = field(default_factory=dict)  # The last ones before each checkpoint, by step.


@dataclass(frozen=True, kw_only=True)
class AttemptSummary:
    number: int
    folder: str
    outcome: str
    end_was_seen: bool  # False if it is running, or was killed together with its monitor.
    user: str | None
    command: str | None
    commit: str | None
    tags: dict[str, str]
    world_size: int
    steps: int
    # The attempt and the step that it went on from. Attempt 0 is the beginning, and None is unknown.
    resumed_attempt: int | None
    resumed_step: int | None
    redone_steps: int
    # Its timeline, in order: start-up, steps that were kept, steps that were redone, and no steps.
    started_at: float
    first_step_at: float
    kept_until: float
    trained_until: float
    ended_at: float
    useful_seconds: float
    lost_seconds: dict[str, float]  # Keyed by `Lost`. It includes the gap before the next attempt.


@dataclass(frozen=True, kw_only=True)
class CheckpointAdvice:
    failures: int
    seconds_between_failures: float
    save_seconds: float
    current_seconds: float | None  # The time between checkpoints now.
    interval_seconds: float
    interval_steps: int | None


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """An entry of `rankwatch runs --json`. The user, command, commit, tags and outcome are the last attempt's."""

    run: str
    user: str | None
    command: str | None
    commit: str | None
    tags: dict[str, str]
    outcome: str
    attempts: int
    goodput_ratio: float | None
    lost_seconds: dict[str, float]
    useful_seconds: float
    started_at: float
    ended_at: float
    checkpoint_advice: CheckpointAdvice | None
    attempt_details: tuple[AttemptSummary, ...]


@dataclass(frozen=True, kw_only=True)
class NodeSummary:
    """An entry of `rankwatch nodes --json`."""

    node: str
    runs: int  # That used it.
    findings: int  # That named it, of the kinds that a node can cause.
    suspect: bool
    faulty_runs: int  # That had a fault which counts against it.
    score: float  # From 0 to 1.
    last_fault_at: float | None
    kinds: dict[str, int]


@dataclass(frozen=True)
class Skipped:
    folder: str
    reason: str
