"""Keeps the trace that torch writes in one call, and reads its events. Reading needs no torch."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from sys import intern

from rankwatch.profiling.events import COLLECTIVES, MEMORY, NODE, Allocation, Events, Kernel, Operation

PIECE_CHARACTERS = 2**20  # The file is read in pieces, since it can have hundreds of megabytes.

_OPERATIONS = ("cpu_op", "user_annotation")
_KERNELS = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_CUDA = "1"  # In `c10::DeviceType`.

# The fields are picked out of the text. A JSON parser would lose the whole profile to one bad value, and Kineto neither
# escapes every name nor checks the values that it is given.
_FIELD = re.compile(
    r'"(ph|cat|tid|ts|dur|id|External id|Sequence number|Fwd thread id|Bytes|Device Type|correlation|name)": '
    r'(?:"(.*)",?\n|(-?[\d.]+))'
)
_BASE_TIME = re.compile(r'"baseTimeNanoseconds": (\d+)')
_EVENT_END = "\n  },"  # The last event lacks the comma. It only marks the end of the trace.
_FILE_END = b'trace.json" }'  # Its last field is its own path.


@dataclass(frozen=True)
class SavedTrace:
    """An open file that has no name any more, so that nothing is left behind if its process is killed."""

    descriptor: int
    ended_at: int  # When the GPU had finished the profiled work, in nanoseconds since the epoch.

    @classmethod
    def written_by(cls, save: Callable[[str], None], ended_at: int) -> "SavedTrace":
        """Raises OSError if the trace isn't written whole. Torch itself reports no such failure."""
        with tempfile.TemporaryDirectory(prefix="rankwatch-profile-") as folder:
            path = Path(folder, "trace.json")
            save(str(path))
            with path.open("rb") as file:
                file.seek(-len(_FILE_END), os.SEEK_END)
                if file.read() != _FILE_END:
                    raise OSError("the trace is cut short")
                return cls(os.dup(file.fileno()), ended_at)

    def size_bytes(self) -> int:
        return os.fstat(self.descriptor).st_size

    def close(self) -> None:
        os.close(self.descriptor)


def read_trace(trace: SavedTrace) -> Events:
    """The trace's events. Threads have the system's ids."""
    events = Events()
    kernels: list[tuple[Kernel, str]] = []  # Each with the id of CUDA's call that launched it.
    launched_at: dict[str, int] = {}
    # A node names the thread that made it by a number of the profiler's own. The arrows from forward to backward
    # operators show which thread that is. Each end of an arrow comes straight after its operator.
    arrow_starts: dict[str, int] = {}
    arrow_ends: dict[str, int] = {}
    maker = 0
    for fields, start in _events(trace):
        category, name = fields.get("cat"), intern(fields.get("name", ""))
        end, number = start + _nanoseconds(fields.get("dur", "0")), int(fields.get("External id", 0))
        if category in _OPERATIONS:
            maker = int(fields.get("Fwd thread id", 0))
            node = (maker, int(fields.get("Sequence number", -1))) if name.startswith(NODE) else None
            overlaps = name.startswith(COLLECTIVES)
            events.operations.append(Operation(name, start, end, int(fields["tid"]), number, node, overlaps))
        elif name == MEMORY:
            on_gpu = fields["Device Type"] == _CUDA
            events.allocations.append(Allocation(start, int(fields["tid"]), int(fields["Bytes"]), on_gpu))
        elif category in _KERNELS:
            kernels.append((Kernel(name, start, end, int(fields["tid"]), number), fields.get("correlation", "")))
        elif category in _LAUNCHES and "correlation" in fields:
            launched_at[fields["correlation"]] = start
        elif category == "fwdbwd" and fields["ph"] == "s":
            arrow_starts[fields["id"]] = int(fields["tid"])
        elif category == "fwdbwd":
            arrow_ends[fields["id"]] = maker
    threads = {maker: arrow_starts[arrow] for arrow, maker in arrow_ends.items() if arrow in arrow_starts}
    events.operations = [
        op if op.node is None else op._replace(node=(threads.get(op.node[0], 0), op.node[1]))
        for op in events.operations
    ]
    # Training goes on while the profiler stops, so the trace also has the first kernels of the next step.
    events.kernels = [
        kernel
        for kernel, launch in kernels
        if kernel.launched_by or launched_at.get(launch, kernel.start) < trace.ended_at
    ]
    return events


def _events(trace: SavedTrace) -> Iterator[tuple[dict[str, str], int]]:
    """Each event's fields, and its start in nanoseconds since the epoch."""
    with open(trace.descriptor, encoding="utf-8", errors="replace", closefd=False) as file:
        file.seek(0)
        header = "".join(takewhile(lambda line: '"traceEvents"' not in line, file))
        base, rest = int(_BASE_TIME.findall(header)[0]), ""
        while piece := file.read(PIECE_CHARACTERS):
            *whole, rest = (rest + piece).split(_EVENT_END)
            for event in whole:
                fields = {key: number or text.replace('\\"', '"') for key, text, number in _FIELD.findall(event)}
                yield fields, base + _nanoseconds(fields["ts"])


def _nanoseconds(microseconds: str) -> int:
    """Kineto writes three decimals. A float would lose the last of them."""
    return int(microseconds.replace(".", ""))
