"""What rank 0 notes at its first step and at each checkpoint, so that the hub can tell where an attempt resumed.

Weights and batches appear only as digests.
"""

from rankwatch.base.records import Record

FOLLOWED_STEPS = 3  # A scheduler that wasn't restored shows by the second step. Three batches don't repeat by chance.


class OptimizerState(Record, kw_only=True):
    name: str  # Its class, with a number if there are several.
    has_state: bool  # Whether it holds momentum or the like.
    steps: int | None = None  # Its own count, if it keeps one on the CPU.
    rates: tuple[float, ...] = ()  # Its highest learning rate: at this moment, and then in each step that followed.


class BatchDigests(Record):
    """The batches of consecutive steps."""

    whole: tuple[int, ...] = ()
    labels: tuple[int, ...] = ()  # Of each batch's last field, which random augmentation seldom changes.


class FileMark(Record, kw_only=True):
    """Identifies a file without reading it."""

    name: str  # The last two parts of its path.
    size_bytes: int
    modified_ns: int  # It survives a rename.
    is_index: bool = False  # The `.metadata` of a distributed checkpoint, whose tensors are in other files.


class TrainingState(Record, kw_only=True):
    """The state of training at one moment, and the first steps after it."""

    step: int  # Steps that this process had made.
    weights: tuple[int, ...] = ()  # A checkpoint has two if they differ: as saved, and as the next step found them.
    optimizers: tuple[OptimizerState, ...] = ()
    batches: BatchDigests = BatchDigests()
    files: tuple[FileMark, ...] = ()  # Those that were loaded before a start, or written at a checkpoint.


class Start(TrainingState, kw_only=True):
    """The state just before the first update of the weights."""

    model_loads: int = 0  # Calls of `Module.load_state_dict` until then.


class Checkpoint(TrainingState, kw_only=True):
    """Everything that was saved between two steps."""

    age_seconds: float  # The process's age when the save began.
    seconds: float = 0.0  # How long it held up training.
    epoch: BatchDigests = BatchDigests()  # The first batches of the epoch that it is in.
    is_mid_epoch: bool = False  # The training loader is known to have had batches left.


class CheckpointNotes(Record):
    start: Start
    checkpoints: tuple[Checkpoint, ...] = ()  # The last few. The hub keeps the earlier ones.
