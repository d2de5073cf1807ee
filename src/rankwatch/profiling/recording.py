"""What a window recorded, as plain data, and how the rank's table and trace are built from it. It needs no torch."""

import heapq
from dataclasses import dataclass

from rankwatch.profiling.events import Columns, read_events
from rankwatch.profiling.saved_trace import SavedTrace, read_trace
from rankwatch.profiling.spans import LABEL, Key, Range, Spans
from rankwatch.profiling.table import add_up
from rankwatch.profiling.trace import write_trace
from rankwatch.schema.profile import MAX_RANK_TRACE_EVENTS, TRACE_EVENTS, Capture, Layer, ProfileOrder

MAX_ROWS = 8000  # Both passes of a dense model of 200 blocks. A mixture of experts can have more.
KINETO_LOG_LEVEL = "KINETO_LOG_LEVEL"


@dataclass(frozen=True, kw_only=True)
class Recording:
    order: ProfileOrder
    rank: int
    notes: tuple[str, ...]
    with_gpu: bool
    source: Columns | SavedTrace
    marks: dict[int, int]  # The range that marks the end of each step.
    marked: dict[str, tuple[Key, Range]]  # The ranges of modules, sections and waits, by label.

    def capture(self) -> Capture:
        """Build the table and the trace of the steps that were recorded whole."""
        source, marked, notes = self.source, self.marked, self.notes
        events = read_events(source) if isinstance(source, Columns) else read_trace(source)
        labelled = {operation.name: operation for operation in events.operations if operation.name.startswith(LABEL)}
        start, *ends = (labelled[f"{LABEL}{index}"] for index in self.marks.values())
        steps = {step: end.start for step, end in zip(list(self.marks)[1:], ends, strict=True)}
        events.operations = [op for op in events.operations if op.name in marked or op.name not in labelled]
        spans = Spans(events.operations, marked, start, ends[-1].start)
        layers = add_up(spans, events, len(steps))
        if self.with_gpu and not events.kernels:
            notes += (f"no kernel was seen. Set {KINETO_LOG_LEVEL}=2 to learn whether CUPTI is missing or denied",)
        if len(layers) > MAX_ROWS:
            notes += (f"only the {MAX_ROWS:,} longest rows are kept, so folded rows lack some of their layers",)
            layers = _longest(layers)
        limit = min(TRACE_EVENTS // len(self.order.ranks), MAX_RANK_TRACE_EVENTS)
        trace, left_out = write_trace(
            self.rank, events, spans, {label: key for label, (key, _) in marked.items()}, steps, limit
        )
        if left_out:
            notes += (f"the trace has only the {limit:,} longest events",)
        return Capture(
            order=self.order,
            rank=self.rank,
            first_step=min(steps),
            steps=len(steps),
            on_gpu=bool(events.kernels),
            layers=tuple(layers),
            notes=notes,
            trace=trace,
        )


def _longest(layers: list[Layer]) -> list[Layer]:
    def seconds(index: int) -> float:
        return layers[index].total.cpu_seconds + layers[index].total.cuda_seconds

    return [layers[index] for index in sorted(heapq.nlargest(MAX_ROWS, range(len(layers)), key=seconds))]
