"""Writes one rank's part of the merged trace, in the Chrome trace format. Each rank appears as a process."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

from rankwatch.profiling.events import NODE, Events, Kernel, Operation
from rankwatch.profiling.spans import Key, Spans
from rankwatch.schema.settings import MAX_NAME_LENGTH

LANES = 10_000  # Thread ids set aside for each rank, since Perfetto needs them to be unique across processes.

Slice = tuple[int, int, str, str]  # Its start, end, name and category.


def write_trace(
    rank: int, events: Events, spans: Spans, labels: Mapping[str, Key], steps: Mapping[int, int], limit: int
) -> tuple[bytes, int]:
    """Returns the deflated events, and how many short ones were left out. `steps` has each step's end time."""
    first, last = spans.root.start, spans.root.end
    every: list[Operation | Kernel] = [*(op for op in events.operations if first <= op.start < last), *events.kernels]
    kept = sorted(every, key=lambda event: event.start - event.end)[:limit]
    kept.sort(key=lambda event: event.start)
    starts = zip((first, *steps.values()), steps.items(), strict=False)
    lanes = {"steps": [(start, end, f"step {step}", "step") for start, (step, end) in starts]}
    lanes |= _lanes(kept, spans, labels)
    pid = (rank + 1) * LANES
    parts = [
        json.dumps({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"rank {rank}"}}),
        json.dumps({"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": rank}}),
    ]
    for tid, (lane, slices) in enumerate(lanes.items(), pid + 1):
        parts.append(json.dumps({"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": lane}}))
        parts += _nested(slices, f'"ph":"X","pid":{pid},"tid":{tid}')
    return zlib.compress(",".join(parts).encode(), 1), len(every) - len(kept)


def _lanes(events: list[Operation | Kernel], spans: Spans, labels: Mapping[str, Key]) -> dict[str, list[Slice]]:
    owners = {(span.thread, span.start): span.rows[-1].name for span in spans.all if span.node is not None}
    lanes: defaultdict[str, list[Slice]] = defaultdict(list)
    busy: list[int] = []  # For each lane of overlapping operations, when its last one ends.
    for event in events:
        name, start, end = event.name, event.start, event.end
        if isinstance(event, Kernel):
            lanes[f"GPU stream {event.stream}"].append((start, end, name, "kernel"))
            continue
        lane = "training thread" if event.thread == spans.root.thread else f"thread {event.thread}"
        category = "operator"
        if name in labels:
            name, category = labels[name].name, labels[name].kind.value
        elif event.node is not None:
            name, category = f"{owners[event.thread, start]}: {name.removeprefix(NODE)}", "backward"
        elif event.overlaps:
            index = next((index for index, until in enumerate(busy) if until <= start), len(busy))
            busy[index : index + 1] = [end]
            lane = f"in flight {index + 1}"
        lanes[lane].append((start, min(end, spans.root.end), name, category))
    return lanes


def _nested(slices: list[Slice], place: str) -> Iterator[str]:
    """Yield each slice as JSON, cut to end within the one around it, since a viewer would drop it otherwise.

    Times are whole microseconds, which stay exact as doubles.
    """
    quoted = cache(lambda name: json.dumps(name[:MAX_NAME_LENGTH]))
    ends: list[int] = []
    for start_ns, end_ns, name, category in slices:
        start, end = start_ns // 1000, end_ns // 1000
        while ends and ends[-1] <= start:
            ends.pop()
        ends.append(min(end, ends[-1]) if ends else end)
        yield f'{{{place},"name":{quoted(name)},"cat":"{category}","ts":{start},"dur":{ends[-1] - start}}}'
