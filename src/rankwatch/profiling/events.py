"""Reads the profiler's events into plain records. Torch's `events()` builds a tree, which takes far longer."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.autograd import DeviceType

NODE = "autograd::engine::evaluate_function: "
_MEMORY, _OUT_OF_MEMORY = "[memory]", "[OutOfMemory]"
_COLLECTIVES = "gloo:", "nccl:"
_RUNTIME = re.compile("cu(da)?[A-Z]")  # CUDA's own calls, whose ids are not those of operators.


class Operation(NamedTuple):
    """Something that ran on the host. Times are nanoseconds since the epoch."""

    name: str
    start: int
    end: int
    thread: int  # As the profiler numbers them.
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


def read_events(found: Iterable[Any], *, with_gpu: bool) -> Events:
    """Convert Kineto's events. Each method call takes a microsecond while the job waits, so it makes few."""
    events = Events()
    for event in found:
        name, start = event.name(), event.start_ns()
        on_gpu = with_gpu and event.device_type() == DeviceType.CUDA
        if name == _MEMORY:
            events.allocations.append(Allocation(start, event.start_thread_id(), event.nbytes(), on_gpu))
            continue
        end = start + max(event.duration_ns(), 0)
        if name == _OUT_OF_MEMORY or (on_gpu and event.is_user_annotation()):  # An annotation is no kernel.
            continue
        if on_gpu:
            events.kernels.append(Kernel(name, start, end, event.device_resource_id(), event.linked_correlation_id()))
        elif name.startswith("aten::") or not (with_gpu and (event.linked_correlation_id() or _RUNTIME.match(name))):
            node = (event.fwd_thread_id(), event.sequence_nr()) if name.startswith(NODE) else None
            number = event.correlation_id() if with_gpu else 0
            overlaps = name.startswith(_COLLECTIVES)
            events.operations.append(Operation(name, start, end, event.start_thread_id(), number, node, overlaps))
    return events
