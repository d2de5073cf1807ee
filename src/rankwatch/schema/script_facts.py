"""What advice needs besides step times: the script's own settings and lines, and samples of its stack."""

from enum import Enum

from rankwatch.base.frames import Frame
from rankwatch.base.records import Record

OBSERVED_RANKS = 8  # Ranks run the same script, so a few are enough. This keeps the cost the same in a job of any size.


def is_observed(rank: int, world_size: int) -> bool:
    """Whether this rank's script is observed. The first and last always are, since they often log and save."""
    return rank % _spacing(world_size) == 0 or rank == world_size - 1


def observed_ranks(world_size: int) -> list[int]:
    return sorted({*range(0, world_size, _spacing(world_size)), world_size - 1}) if world_size else []


def _spacing(world_size: int) -> int:
    return max(-(-world_size // OBSERVED_RANKS), 1)


class LoaderFacts(Record, kw_only=True):
    """The settings of a `DataLoader`."""

    where: Frame | None = None  # The line that built it.
    num_workers: int = 0
    persistent_workers: bool = False
    is_iterable: bool = False  # It reads an `IterableDataset`.


class Accumulation(Record, kw_only=True):
    """The backward passes of a typical step."""

    passes: int = 1
    synced_passes: int = 0  # Those in which DDP or FSDP reduced gradients.
    redundant_passes: int = 0  # Those that did, and were followed by another before any optimizer stepped.
    early_wait_ratio: float | None = None  # The share of the step's waiting before its last pass. None on a GPU.


class Padding(Record, kw_only=True):
    padding_ratio: float  # The share of a batch's positions that are padding.
    trimmable_ratio: float  # The share that lies beyond the batch's longest sample.


class Recompiles(Record, kw_only=True):
    """The function that `torch.compile` has compiled most often."""

    function: str
    compiles: int
    reason: str | None = None  # The guard that failed last, in Dynamo's words.


class ScriptFacts(Record, kw_only=True):
    """What the probe has seen of the training script. None is unknown, or not in use."""

    loader: LoaderFacts | None = None  # The loader whose batches train the model.
    accumulation: Accumulation | None = None
    padding: Padding | None = None
    recompiles: Recompiles | None = None
    is_ddp: bool = False
    has_comm_hook: bool = False
    trainer: str | None = None  # The installed package that runs the loop, such as `transformers`.
    backward_line: Frame | None = None
    checkpoint_line: Frame | None = None
    eval_line: Frame | None = None
    gc_line: Frame | None = None
    compile_line: Frame | None = None


class Activity(str, Enum):
    """What the training thread, or a loader worker, is doing in a stack sample."""

    TRAINING = "training"  # In the model, autograd, the optimizer or the compiler.
    UPKEEP = "upkeep"  # Work between phases that training needs: clipping, `zero_grad`, the scheduler.
    LOADING = "loading"  # In a `DataLoader`, on the training thread.
    RECEIVING = "receiving"  # Taking over the tensors of a batch that a loader worker has finished.
    MAKING = "making"  # In a statement of the loop that makes the batch, outside any `DataLoader`.
    WORKER = "worker"  # In a loader worker, or on a thread of the script that makes batches.
    SAMPLER = "sampler"  # In code that a `DataLoader` calls to choose its indices, or as an epoch starts.
    SHUFFLING = "shuffling"  # In the script's own code that shuffles data or builds a loader.
    WAITING = "waiting"  # In a collective that the script called.
    ASIDE = "aside"  # In a statement of the loop whose result training doesn't use, such as logging.
    SCRIPT = "script"  # In any other code of the script.


class SampledLine(Record):
    where: Frame
    activity: Activity
    time_ratio: float  # Its share of its thread's time.


class NodeSamples(Record, kw_only=True):
    """What an agent has sampled on its node, since the job began to train."""

    samples: int = 0  # Of the training thread's stack. 0 if py-spy is missing or denied.
    lines: tuple[SampledLine, ...] = ()
    # The share of time in `ASIDE` lines that the probe has timed as `forward`, since they run before the backward pass.
    aside_in_forward_ratio: float = 0.0
    sources: tuple[tuple[Frame, str], ...] = ()  # The text of these lines, and of those in the ranks' `ScriptFacts`.
    cores: float | None = None  # That the node's ranks may use.
    busy_cores: float | None = None  # That they and their loader workers do use, on average.
    gpu_utilization_ratio: float | None = None  # The mean over their GPUs.
