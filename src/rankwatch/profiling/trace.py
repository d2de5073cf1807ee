"""One rank's part of the merged trace, in the Chrome trace format. The rank is a process there."""

import heapq
import json
import zlib
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from rankwatch.profiling.events import NODE, Events
from rankwatch.profiling.spans import Key, Spans
from rankwatch.schema.settings import MAX_NAME_LENGTH

LANES = 10_000  # For each rank, since Perfetto wants no two processes to have a thread of the same number.
_STEPS, _TRAINING = "steps", "training thread"


class _Slice(NamedTuple):
    lane: str
    start: int
    end: int
    name: str
    category: str


def write_trace(
    rank: int, events: Events, spans: Spans, labels: Mapping[str, Key], steps: Mapping[int, int], limit: int
) -> tuple[bytes, int]:
    """`steps` holds when each ended. Returns the deflated events, and how many short ones were left out."""
    every = list(_slices(events, spans, labels, steps))
    kept = heapq.nlargest(limit, every, key=lambda part: part.end - part.start) if len(every) > limit else every
    order = {_STEPS: 0, _TRAINING: 1}
    kept.sort(key=lambda part: (order.get(part.lane, 2), part.lane, part.start, -part.end))
    pid = (rank + 1) * LANES
    found: list[dict[str, Any]] = [
        {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"rank {rank}"}},
        {"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": rank}},
    ]
    for tid, (lane, parts) in enumerate(groupby(kept, lambda part: part.lane), pid + 1):
        found.append({"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": lane}})
        found += [event | {"pid": pid, "tid": tid} for event in _nested(parts)]
    return zlib.compress(json.dumps(found, separators=(",", ":"))[1:-1].encode(), 1), len(every) - len(kept)


def _slices(events: Events, spans: Spans, labels: Mapping[str, Key], steps: Mapping[int, int]) -> Iterator[_Slice]:
    first, last = spans.root.start, spans.root.end
    for (step, end), start in zip(steps.items(), (first, *steps.values()), strict=False):
        yield _Slice(_STEPS, start, end, f"step {step}", "step")
    owners = {(span.thread, span.start): span.rows[-1].name for span in spans.all if span.node is not None}
    busy: list[int] = []  # Until when, for each lane of operations that overlap.
    for operation in sorted(events.operations, key=lambda operation: operation.start):
        name, start, end, thread = operation[:4]
        if not first <= start < last:
            continue
        lane, category = _TRAINING if thread == spans.root.thread else f"thread {thread}", "operator"
        if name in labels:
            name, category = labels[name].name, labels[name].kind.value
        elif operation.node is not None:
            name, category = f"{owners[thread, start]}: {name.removeprefix(NODE)}", "backward"
        elif operation.overlaps:
            index = next((index for index, until in enumerate(busy) if until <= start), len(busy))
            busy[index : index + 1] = [end]
            lane = f"in flight {index + 1}"
        yield _Slice(lane, start, min(end, last), name, category)
    for kernel in events.kernels:
        yield _Slice(f"GPU stream {kernel.stream}", kernel.start, kernel.end, kernel.name, "kernel")


def _nested(parts: Iterator[_Slice]) -> Iterator[dict[str, Any]]:
    """A viewer drops a slice that outlasts the one around it. Whole microseconds stay exact as doubles."""
    ends: list[int] = []
    for part in parts:
        start, end = part.start // 1000, part.end // 1000
        while ends and ends[-1] <= start:
            ends.pop()
        ends.append(min(end, ends[-1]) if ends else end)
        yield {
            "ph": "X",
            "name": part.name[:MAX_NAME_LENGTH],
            "cat": part.category,
            "ts": start,
            "dur": ends[-1] - start,
        }
