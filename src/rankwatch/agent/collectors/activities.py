"""Says what a rank is doing in each sample of its stack, and on which of the user's lines."""

import re
from collections import Counter

from rankwatch.agent.collectors import stacks
from rankwatch.agent.collectors.source import source_line
from rankwatch.agent.collectors.stacks import Frames
from rankwatch.agent.collectors.statements import unneeded_lines
from rankwatch.base.frames import Frame, TrainingLoop, is_users, where_of
from rankwatch.schema.script_facts import Activity

_SAVING = ("/torch/serialization.py", "/torch/distributed/checkpoint/", "/safetensors/")
_UPKEEP = ("/torch/nn/utils/", "/torch/optim/", "/torch/amp/")
_TRAINING = (
    *("/torch/autograd/", "/torch/nn/functional.py", "/torch/functional.py", "/torch/cuda/graphs.py"),
    *("/torch/_dynamo/", "/torch/_inductor/", "/torch/_functorch/", "/torch/distributed/"),
)
_EPOCH_FUNCTIONS = ("__iter__", "__init__", "_reset", "_next_index")  # Of the DataLoader and its iterators.
_SHUFFLES = re.compile(r"shuffle|randperm|permutation|set_epoch|DataLoader\(", re.I)
_UPDATES_WEIGHTS = re.compile(r"(-=|\b(add|sub|addcdiv)_\().*\.grad\b|\.grad\b.*(/=|\bdiv_\()")


def source_of(frame: Frame) -> str:
    return source_line(frame.file, frame.line)


def classify(samples: Counter[Frames], loop: TrainingLoop) -> Counter[tuple[Frame, Activity]]:
    """Count the training thread's samples by line and activity. Those that advice has no use for are left out."""
    known = {frames: _library_activity(frames) for frames in samples if not _passes(frames, _SAVING)}
    training: dict[tuple[str, str], set[int]] = {}  # The user's lines that lead into training, by file and function.
    for frames, activity in known.items():
        for frame in frames if activity is Activity.TRAINING else ():
            if is_users(frame.file):
                training.setdefault((frame.file, frame.function), set()).add(frame.line)
    counts: Counter[tuple[Frame, Activity]] = Counter()
    for frames, activity in known.items():
        activity = activity or _script_activity(frames, training, loop)
        if activity is not None and (where := where_of(frames, loop)):
            counts[where, activity] += samples[frames]
    return counts


def classify_worker(samples: Counter[Frames]) -> Counter[tuple[Frame, Activity]]:
    counts: Counter[tuple[Frame, Activity]] = Counter()
    for frames, count in samples.items():
        if stacks.is_in_worker_loop(frames) and (where := where_of(stacks.in_worker(frames))):
            counts[where, Activity.WORKER] += count
    return counts


def _passes(frames: Frames, files: tuple[str, ...]) -> bool:
    return any(part in frame.file for frame in frames for part in files)


def _library_activity(frames: Frames) -> Activity | None:
    """The activity, if the part of torch that the stack passes through shows it."""
    loader = next((index for index, frame in enumerate(frames) if stacks.waits_for_loader((frame,))), None)
    if loader is not None:
        if _passes(frames[:loader], ("/torch/multiprocessing/reductions.py",)):
            return Activity.RECEIVING
        is_sampler = frames[loader].function in _EPOCH_FUNCTIONS and where_of(frames[:loader]) is not None
        return Activity.SAMPLER if is_sampler else Activity.LOADING
    if _passes(frames, ("/torchmetrics/",)):  # Its metrics are modules too.
        return None
    for frame in frames:
        is_step = frame.function == "wrapper" and frame.file.endswith("/torch/optim/optimizer.py")
        if is_step or frame.function == "_call_impl" or stacks.starts_backward(frame):
            return Activity.TRAINING
    if _passes(frames, _UPKEEP) or frames[0].function == "zero_grad" or _UPDATES_WEIGHTS.search(source_of(frames[0])):
        return Activity.UPKEEP
    if stacks.waits_for_ranks(frames):
        return Activity.WAITING
    return Activity.TRAINING if _passes(frames, _TRAINING) else None


def _script_activity(frames: Frames, training: dict[tuple[str, str], set[int]], loop: TrainingLoop) -> Activity | None:
    """The activity of the script's own code, by the statement of the training loop that runs it. None outside it."""
    own = [frame for frame in frames if is_users(frame.file)]
    depth = next((index for index, frame in enumerate(own) if (frame.file, frame.function) in training), None)
    makes_batches = any(map(loop.makes_batches, frames))
    if depth is None:
        return Activity.MAKING if makes_batches else Activity.SCRIPT
    statement = own[depth]
    unneeded, outside = unneeded_lines(statement.file, frozenset(training[statement.file, statement.function]))
    if statement.line in outside:
        return None
    if any(_SHUFFLES.search(source_of(frame)) for frame in own[: depth + 1]):
        return Activity.SHUFFLING
    if makes_batches:
        return Activity.MAKING
    return Activity.ASIDE if statement.line in unneeded else Activity.SCRIPT
