"""What a rank reports about itself."""

from dataclasses import field
from enum import Enum

from rankwatch.base.frames import TrainingLoop
from rankwatch.base.records import Record
from rankwatch.schema.checkpoints import CheckpointNotes
from rankwatch.schema.script_facts import ScriptFacts
from rankwatch.schema.symptoms import Symptom

# Four times the largest job that is benchmarked. It bounds the memory that a bad rank number can take.
MAX_RANKS = 65_536
UNCOUNTED = -1  # Stands for the sequence number of a group whose collectives can't be counted.


class Setup(Record, kw_only=True):
    """Facts about the rank's setup that can only be read inside its process."""

    torch: str | None = None
    gpu_bytes: int | None = None  # Under MIG, the instance's.
    visible_gpus: int | None = None
    other_contexts: tuple[str, ...] = ()  # UUIDs of the GPUs, besides its own, on which it has a CUDA context.


class RankState(str, Enum):
    STARTING = "starting"
    RUNNING = "running"
    STOPPED = "stopped"  # By a signal or a debugger.
    FINISHED = "finished"
    FAILED = "failed"  # By an exception, or gone without running its exit handlers.


class BlindSpot(str, Enum):
    POLLING = "polling"  # The script polls for its collectives, so its waiting is measured as work.
    NO_STEPS = "no_steps"  # Backward passes run, and no optimizer ends a step.
    NO_PHASES = "no_phases"  # A step table that doesn't say how much of a step was waiting.
    KERNEL_WAITS = "kernel_waits"  # Kernels wait for other ranks where no hook can time it, as with symmetric memory.
    SINGLE_QUEUE = "single_queue"  # Under CUDA_DEVICE_MAX_CONNECTIONS=1, a part of each step is timed only as a whole.
    UNTIMED_STEPS = "untimed_steps"  # The GPU's clock has no phases for many steps.


class Group(Record):
    """A process group. Its members are the ranks that report the same key."""

    key: str
    size: int
    timeout_seconds: float | None = None


class RankInfo(Record, kw_only=True):
    """The facts about a rank that seldom change. They are sent only when they do, or when the hub asks."""

    rank: int
    world_size: int
    device: str | None = None  # As torch names it: "cpu" or "cuda:1".
    gpu_uuid: str | None = None
    setup: Setup | None = None
    rate_labels: tuple[tuple[str, int], ...] = ()  # The optimizer and group of each rate in a record.
    sections: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()
    role: str = ""  # Ranks with the same role do the same work.
    replicas: int | None = None  # The size of the data-parallel group, if a wrapper shows it.
    shards: int = 1  # How many ranks share a batch by tensor parallelism.
    uneven_steps: bool = False  # True under DDP's `join`, where ranks may be at different step numbers.
    infers: bool = False  # The rank has no optimizer, and its steps are batches of inference.
    withdrawn_steps: int = 0  # Such steps that it made before it began to train. It then counted from 0 again.
    profiled_steps: tuple[tuple[int, int], ...] = ()  # The first and last step that each recent profile slowed.
    broken_hooks: tuple[str, ...] = ()
    blind_spots: tuple[BlindSpot, ...] = ()
    symptoms: tuple[Symptom, ...] = ()
    interactive: bool = False
    one_node: bool = False  # Every rank of the job is known to be on this rank's node.
    loop: TrainingLoop = field(default_factory=TrainingLoop)
    script: ScriptFacts | None = None  # Only on the few ranks that are observed for advice.
    checkpoints: CheckpointNotes | None = None  # Only on rank 0, from its first step on.


class AllocatorMemory(Record):
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    retries: int = 0  # How often the allocator had to empty its cache to find room.
