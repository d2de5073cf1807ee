"""One run of `torch.profiler`, from its warm-up to its recording. Only the training thread may drive it."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.autograd import profiler as torch_profiler
from torch.profiler import ProfilerActivity

from rankwatch.base.text import encodable
from rankwatch.profiling import libtorch
from rankwatch.profiling.events import Columns, copy_columns
from rankwatch.profiling.modules import Guard, ModuleWatch
from rankwatch.profiling.names import name_modules
from rankwatch.profiling.ranges import Ranges
from rankwatch.profiling.recording import KINETO_LOG_LEVEL, Recording
from rankwatch.profiling.saved_trace import SavedTrace
from rankwatch.profiling.spans import LABEL, Key, Range
from rankwatch.schema.profile import Capture, ProfileOrder, RowKind
from rankwatch.schema.settings import MAX_NAME_LENGTH

Marked = dict[str, tuple[Key, Range]]
NO_ROOM = "torch's trace couldn't be saved in the temporary folder. Set TMPDIR to one with room, or ask for fewer steps"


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
        self._saves_trace = libtorch.is_supported()
        # With `trace_only`, torch's stop builds no tree of events. They can then only be saved.
        config = torch._C._profiler._ExperimentalConfig(trace_only=True) if self._saves_trace else None
        self._profiler = torch.profiler.profile(activities=activities, profile_memory=True, experimental_config=config)
        with _quiet_kineto():
            self._profiler.prepare_trace()

    @property
    def steps(self) -> int:
        return max(len(self._marks) - 1, 0)

    @property
    def can_detach(self) -> bool:
        """Whether `detach` may be used. In a backward pass, autograd would go on recording while the profiler stops."""
        return self._saves_trace and torch._C._current_graph_task_id() == -1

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
        with self._on_its_gpu():
            self._profiler.stop_trace()

    def take_recording(self, rank: int, notes: tuple[str, ...]) -> Recording | Capture:
        """Get the events out of torch. Call it once, after `stop`."""
        recorder: Any = self._profiler.profiler
        # Take the results from torch, so that they are freed on return and not by a collection in some later step.
        results, recorder.kineto_results = recorder.kineto_results, None
        if self._saves_trace:
            return self._saved(results.save, time.time_ns(), self._marked(), rank, notes)
        columns = copy_columns(results.events(), None if self._gpu is None else DeviceType.CUDA)
        return self._recording(columns, self._marked(), rank, notes)

    def detach(self, rank: int, notes: tuple[str, ...]) -> Callable[[], Recording | Capture]:
        """Stop recording, and return a function that does the slow part of `stop` and `take_recording`.

        Any thread may call that, and it needs the GIL only for moments. No profiler may start until it is done.
        """
        self._modules.stop()
        self.ranges.close()
        marked = self._marked()
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        libtorch.leave_profiler()
        torch_profiler._run_on_profiler_stop()
        self.recording, ended_at = False, time.time_ns()

        def finish() -> Recording | Capture:
            with self._on_its_gpu(), libtorch.stopped_profiler() as save:
                return self._saved(save, ended_at, marked, rank, notes)

        return finish

    def _on_its_gpu(self) -> AbstractContextManager[object]:
        """Make the rank's GPU current. A call to CUDA could otherwise create a context on GPU 0."""
        return nullcontext() if self._gpu is None else torch.cuda.device(self._gpu)

    def _saved(
        self, save: Callable[[str], None], ended_at: int, marked: Marked, rank: int, notes: tuple[str, ...]
    ) -> Recording | Capture:
        try:
            return self._recording(SavedTrace.written_by(save, ended_at), marked, rank, notes)
        except OSError:
            return Capture(order=self.order, rank=rank, notes=(*notes, NO_ROOM))

    def _recording(self, source: Columns | SavedTrace, marked: Marked, rank: int, notes: tuple[str, ...]) -> Recording:
        return Recording(
            order=self.order,
            rank=rank,
            notes=notes,
            with_gpu=self._gpu is not None,
            source=source,
            marks=self._marks,
            marked=marked,
        )

    def _marked(self) -> Marked:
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
