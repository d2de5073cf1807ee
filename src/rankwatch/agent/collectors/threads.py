"""Reads from py-spy's samples what a rank does besides training: who holds its GIL, and how busy its loader is."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from rankwatch.agent.collectors import stacks
from rankwatch.agent.collectors.stacks import Frames
from rankwatch.base.frames import Frame, TrainingLoop, where_of

MIN_SAMPLES = 20  # Fewer say too little about how busy a loader is.
MAX_NAME_CHARACTERS = 80
_PROBE = str(Path(__file__).parents[2] / "probe")
_IDLE_IN = ("/threading.py", "/queue.py", "/concurrent/futures/thread.py")

Threads = dict[str, Counter[Frames]]  # By py-spy's label, which is `thread (ID): NAME`.


def gil_holders(held: Threads, loop: TrainingLoop) -> Iterator[tuple[str, Frame, int]]:
    """The name, line and count of each sample in which a background thread of the script held the GIL."""
    for label, own in held.items():
        name = label.partition(": ")[2]
        for frames, count in own.items() if name != loop.thread else ():
            is_autograd = not frames[-1].file.endswith("/threading.py") and name != "MainThread"
            if not is_autograd and not any(frame.file.startswith(_PROBE) for frame in frames[-4:]):
                yield name[:MAX_NAME_CHARACTERS] or label, where_of(frames) or frames[0], count


def worker_busy_ratio(worker: Threads) -> float | None:
    """The share of time in which a loader worker makes a batch, and doesn't wait to be asked for one."""
    samples: Counter[bool] = Counter()
    for own in worker.values():
        for frames, count in own.items():
            if stacks.is_in_worker_loop(frames):
                called = stacks.in_worker(frames)[-2] if frames[0].function != "_worker_loop" else None
                samples[called is not None and not called.file.endswith("/multiprocessing/queues.py")] += count
    return _share(samples)


def producer_busy_ratio(producers: Iterable[Counter[Frames]]) -> float | None:
    """The share of time in which threads that make batches do so, and don't wait for room in their queue."""
    samples: Counter[bool] = Counter()
    for own in producers:
        for frames, count in own.items():
            # A thread that only passes a `DataLoader`'s batches on waits in these files too, for the loader's workers.
            samples[not frames[0].file.endswith(_IDLE_IN) or stacks.waits_for_loader(frames)] += count
    return _share(samples)


def _share(samples: Counter[bool]) -> float | None:
    return samples[True] / samples.total() if samples.total() >= MIN_SAMPLES else None
