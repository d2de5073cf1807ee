"""Reads the profiler's events into plain records. Torch's `events()` builds a tree, which takes far longer.

Where `libtorch.py` supports this torch, the records come from `saved_trace.py`. Elsewhere the rank copies the events'
fields with `copy_columns`. `read_events` needs no torch, so another process can run it.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, NamedTuple

NODE = "autograd::engine::evaluate_function: "
MEMORY, _OUT_OF_MEMORY = "[memory]", "[OutOfMemory]"
COLLECTIVES = "gloo:", "nccl:"
_RUNTIME = re.compile("cu(da)?[A-Z]")  # CUDA's own calls, whose ids are not those of operators.


class Operation(NamedTuple):
    """Something that ran on the host. Times are nanoseconds since the epoch."""

    name: str
    start: int
    end: int
    thread: int
    id: int = 0
    node: tuple[int, int] | None = None  # For a step of autograd: the thread that made its node, and its number.
    overlaps: bool = False  # A collective, which may outlast what began it.


class Kernel(NamedTuple):
    """A kernel or a copy on the GPU."""

    name: str
    start: int
    end: int
    stream: int
    launched_by: int  # An operation's id.


class Allocation(NamedTuple):
    at: int
    thread: int
    bytes: int  # Negative when freed.
    on_gpu: bool


@dataclass
class Events:
    operations: list[Operation] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)


@dataclass(frozen=True)
class Columns:
    """The fields of Kineto's events. A list has every event's, and a dict only some events', by their index."""

    names: list[str]
    starts: list[int]
    durations: list[int]
    threads: list[int]
    allocated_bytes: dict[int, int]
    nodes: dict[int, tuple[int, int]]
    # These are empty in a profile without a GPU.
    streams: dict[int, int]  # Of the events on the GPU.
    annotations: set[int]  # The events on the GPU that only label others.
    ids: list[int]
    linked_ids: list[int]


def copy_columns(found: Sequence[Any], gpu_type: object | None) -> Columns:
    """Copy what is needed of Kineto's events. The job waits meanwhile, so this makes few calls, and in bulk.

    `gpu_type` is the device type of the GPU's events, or None if no GPU was profiled.
    """

    def column(method: str, events: Iterable[Any] = found) -> list[Any]:
        return list(map(methodcaller(method), events))

    names = list(map(sys.intern, column("name")))
    node_names = {name for name in set(names) if name.startswith(NODE)}
    gpu_events = () if gpu_type is None else found
    on_gpu = [index for index, kind in enumerate(column("device_type", gpu_events)) if kind == gpu_type]
    return Columns(
        names=names,
        starts=column("start_ns"),
        durations=column("duration_ns"),
        threads=column("start_thread_id"),
        allocated_bytes={index: found[index].nbytes() for index, name in enumerate(names) if name == MEMORY},
        nodes={
            index: (found[index].fwd_thread_id(), found[index].sequence_nr())
            for index, name in enumerate(names)
            if name in node_names
        },
        streams={index: found[index].device_resource_id() for index in on_gpu},
        annotations={index for index in on_gpu if found[index].is_user_annotation()},
        ids=column("correlation_id", gpu_events),
        linked_ids=column("linked_correlation_id", gpu_events),
    )


def read_events(columns: Columns) -> Events:
    events, with_gpu = Events(), bool(columns.ids)
    rows = zip(columns.names, columns.starts, columns.durations, columns.threads, strict=True)
    for index, (name, start, duration, thread) in enumerate(rows):
        on_gpu, end = index in columns.streams, start + max(duration, 0)
        if name == MEMORY:
            events.allocations.append(Allocation(start, thread, columns.allocated_bytes[index], on_gpu))
        elif name == _OUT_OF_MEMORY or index in columns.annotations:
            continue
        elif on_gpu:
            events.kernels.append(Kernel(name, start, end, columns.streams[index], columns.linked_ids[index]))
        elif name.startswith("aten::") or not (with_gpu and (columns.linked_ids[index] or _RUNTIME.match(name))):
            number, overlaps = columns.ids[index] if with_gpu else 0, name.startswith(COLLECTIVES)
            events.operations.append(Operation(name, start, end, thread, number, columns.nodes.get(index), overlaps))
    return events
