"""One run of `torch.profiler`, from its warm-up to its recording. Only the training thread may drive it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from rankwatch.base.text import encodable
from rankwatch.profiling.events import copy_columns
from rankwatch.profiling.modules import Guard, ModuleWatch
from rankwatch.profiling.names import name_modules
from rankwatch.profiling.ranges import Ranges
from rankwatch.profiling.recording import KINETO_LOG_LEVEL, Recording
from rankwatch.profiling.spans import LABEL, Key, Range
from rankwatch.schema.profile import ProfileOrder, RowKind
from rankwatch.schema.settings import MAX_NAME_LENGTH


class Window:
    def __init__(self, order: ProfileOrder, gpu: int | None, guard: Guard, on_call: Callable[[], None]) -> None:
        """Begins the warm-up. `on_call` runs before each call of a module."""
        self.order = order
        self.ranges = Ranges()
        self.recording = False
        self._gpu = gpu
        self._modules = ModuleWatch(self.ranges, guard, on_call)
        self._marks: dict[int, int] = {}  # The range that marks the end of each step.
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (gpu is not None)
        self._profiler = torch.profiler.profile(activities=activities, profile_memory=True)
        with _quiet_kineto():
            self._profiler.prepare_trace()

    @property
    def steps(self) -> int:
        return max(len(self._marks) - 1, 0)

    def start(self, after_step: int, open_sections: Iterable[str]) -> None:
        self._profiler.start_trace()
        self.recording = True
        self.end_step(after_step)
        for name in open_sections:
            self.ranges.enter(RowKind.SECTION, name, calls=0)
        self._modules.start()

    def end_step(self, step: int) -> None:
        self._marks[step] = self.ranges.mark()

    def stop(self, *, wait: bool = True) -> None:
        """Stop the profiler. On a GPU, the last kernels are missing unless `wait` lets it wait for the device."""
        self._modules.stop()
        self.ranges.close()
        if not self.recording:
            self._profiler.start_trace()  # A warm-up has no other way to end.
        self.recording = False
        if not wait:
            self._profiler.profiler.use_device = None  # type: ignore[union-attr]
        with nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
            self._profiler.stop_trace()

    def take_recording(self, rank: int, notes: tuple[str, ...]) -> Recording:
        """Copy the events out of torch. Call it once, after `stop`."""
        recorder: Any = self._profiler.profiler
        columns = copy_columns(recorder.kineto_results.events(), None if self._gpu is None else DeviceType.CUDA)
        recorder.kineto_results = None  # Free them here, or the garbage collector would slow some later step.
        return Recording(
            order=self.order,
            rank=rank,
            notes=notes,
            with_gpu=self._gpu is not None,
            columns=columns,
            marks=self._marks,
            marked=self._marked(),
        )

    def _marked(self) -> dict[str, tuple[Key, Range]]:
        names = name_modules(found.subject for found in self.ranges.all if found.kind is RowKind.MODULE)
        marked = {}
        for index, found in enumerate(self.ranges.all):
            if found.kind is not RowKind.OTHER:
                exact, folded = names[id(found.subject)] if found.kind is RowKind.MODULE else (found.subject,) * 2
                marked[f"{LABEL}{index}"] = Key(found.kind, _tidy(exact), _tidy(folded)), replace(found, subject=None)
        return marked


@contextmanager
def _quiet_kineto() -> Iterator[None]:
    """Silence the two lines that Kineto prints for each window. It reads its log level once, as it first starts."""
    unset = KINETO_LOG_LEVEL not in os.environ
    os.environ.setdefault(KINETO_LOG_LEVEL, "6")
    try:
        yield
    finally:
        if unset:
            del os.environ[KINETO_LOG_LEVEL]


def _tidy(name: str) -> str:
    return encodable(name[-MAX_NAME_LENGTH:])
