"""One run of `torch.profiler`, from its warm-up to the rank's capture. Only the training thread may drive it."""

import heapq
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from rankwatch.base.text import encodable
from rankwatch.profiling.events import read_events
from rankwatch.profiling.modules import Guard, ModuleWatch
from rankwatch.profiling.names import name_modules
from rankwatch.profiling.ranges import LABEL, Range, Ranges
from rankwatch.profiling.spans import Key, Spans
from rankwatch.profiling.table import add_up
from rankwatch.profiling.trace import write_trace
from rankwatch.schema.profile import MAX_RANK_TRACE_EVENTS, TRACE_EVENTS, Capture, Layer, ProfileOrder, RowKind
from rankwatch.schema.settings import MAX_NAME_LENGTH

MAX_ROWS = 8000  # Both passes of a dense model of 200 blocks. A mixture of experts can have more.
_LOG_LEVEL = "KINETO_LOG_LEVEL"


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

    def capture(self, rank: int, notes: tuple[str, ...]) -> Capture:
        """Build the table and the trace of the steps that were recorded whole. Call it after `stop`."""
        recorder: Any = self._profiler.profiler
        events = read_events(recorder.kineto_results.events(), with_gpu=self._gpu is not None)
        recorder.kineto_results = None  # Free them here, or the garbage collector would slow some later step.
        labelled = {operation.name: operation for operation in events.operations if operation.name.startswith(LABEL)}
        start, *ends = (labelled[f"{LABEL}{index}"] for index in self._marks.values())
        steps = {step: end.start for step, end in zip(list(self._marks)[1:], ends, strict=True)}
        marked = self._marked()
        events.operations = [op for op in events.operations if op.name in marked or op.name not in labelled]
        spans = Spans(events.operations, marked, start, ends[-1].start)
        layers = add_up(spans, events, self.steps)
        if self._gpu is not None and not events.kernels:
            notes += (f"no kernel was seen. Set {_LOG_LEVEL}=2 to learn whether CUPTI is missing or denied",)
        if len(layers) > MAX_ROWS:
            notes += (f"only the {MAX_ROWS:,} longest rows are kept, so folded rows lack some of their layers",)
            layers = _longest(layers)
        limit = min(TRACE_EVENTS // len(self.order.ranks), MAX_RANK_TRACE_EVENTS)
        trace, left_out = write_trace(
            rank, events, spans, {label: key for label, (key, _) in marked.items()}, steps, limit
        )
        if left_out:
            notes += (f"the trace has only the {limit:,} longest events",)
        return Capture(
            order=self.order,
            rank=rank,
            first_step=min(steps),
            steps=self.steps,
            on_gpu=bool(events.kernels),
            layers=tuple(layers),
            notes=notes,
            trace=trace,
        )

    def _marked(self) -> dict[str, tuple[Key, Range]]:
        names = name_modules(found.subject for found in self.ranges.all if found.kind is RowKind.MODULE)
        marked = {}
        for index, found in enumerate(self.ranges.all):
            if found.kind is not RowKind.OTHER:
                exact, folded = names[id(found.subject)] if found.kind is RowKind.MODULE else (found.subject,) * 2
                marked[f"{LABEL}{index}"] = Key(found.kind, _tidy(exact), _tidy(folded)), found
        return marked


@contextmanager
def _quiet_kineto() -> Iterator[None]:
    """Silence the two lines that Kineto prints for each window. It reads its log level once, as it first starts."""
    unset = _LOG_LEVEL not in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        yield
    finally:
        if unset:
            del os.environ[_LOG_LEVEL]


def _tidy(name: str) -> str:
    return encodable(name[-MAX_NAME_LENGTH:])


def _longest(layers: list[Layer]) -> list[Layer]:
    def seconds(index: int) -> float:
        return layers[index].total.cpu_seconds + layers[index].total.cuda_seconds

    return [layers[index] for index in sorted(heapq.nlargest(MAX_ROWS, range(len(layers)), key=seconds))]
