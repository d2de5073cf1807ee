"""Adds up a window's time, kernels and memory by row."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rankwatch.profiling.events import Events
from rankwatch.profiling.spans import Key, Span, Spans
from rankwatch.schema.profile import Cost, Layer, RowKind

_CPU, _CUDA, _CPU_BYTES, _CUDA_BYTES = range(4)
_REST = Key.other("(other)")
_LAST = (RowKind.OTHER, RowKind.WAIT)  # These occur in many places, so their rows are listed after the model's.
# NCCL's kernels have their own row. They run until the last rank arrives, so they would inflate the layer from whose
# backward pass DDP launches them.
_NCCL = Key(RowKind.WAIT, "(nccl kernels)", "(nccl kernels)")

Rows = tuple[Key, ...]


def add_up(spans: Spans, events: Events, steps: int) -> list[Layer]:
    amounts, calls = _amounts(spans, events), _calls(spans)
    calls[_NCCL] = sum(kernel.name.startswith("nccl") for kernel in events.kernels)
    calls[_REST] = calls[_REST._replace(backward=True)] = steps
    total: defaultdict[Key, Cost] = defaultdict(Cost)
    own: defaultdict[Key, Cost] = defaultdict(Cost)
    for rows, (cpu, cuda, cpu_bytes, cuda_bytes) in amounts.items():
        cost = Cost(max(cpu, 0) / 1e9, cuda / 1e9, cpu_bytes, cuda_bytes)
        own[rows[-1] if rows else _REST] += cost
        for key in set(rows) or [_REST]:
            total[key] += cost
    return [
        Layer(
            name=key.name,
            folded=key.folded,
            kind=key.kind,
            backward=key.backward,
            depth=depth,
            calls=calls[key],
            total=total[key],
            own=own[key],
        )
        for place, depth in _in_order([rows or (_REST,) for rows in amounts])
        for key in (place, place._replace(backward=True))
        if key in total
    ]


def _amounts(spans: Spans, events: Events) -> dict[Rows, list[int]]:
    amounts: defaultdict[Rows, list[int]] = defaultdict(lambda: [0] * 4)
    for span in (spans.root, *spans.all):
        amounts[span.rows][_CPU] += span.end - span.start
        if span.parent is not None:
            amounts[span.parent.rows][_CPU] -= span.end - span.start
    launchers = {operation.id: operation for operation in events.operations if operation.id}
    for kernel in events.kernels:
        launcher = launchers.get(kernel.launched_by)
        # A kernel that no operator launched, as when a graph is replayed, may be from before the window.
        found = spans.at(launcher.thread, launcher.start) if launcher else None
        if found is not None or (launcher is None and kernel.start >= spans.root.start):
            rows = (_NCCL,) if kernel.name.startswith("nccl") else found.rows if found else ()
            amounts[rows][_CUDA] += kernel.end - kernel.start
    for allocation in events.allocations:
        if found := spans.at(allocation.thread, allocation.at):
            amounts[found.rows][_CUDA_BYTES if allocation.on_gpu else _CPU_BYTES] += allocation.bytes
    return amounts


def _calls(spans: Spans) -> Counter[Key]:
    """Count each row's calls. A layer's backward calls are those of its forward calls that autograd reached."""
    calls: Counter[Key] = Counter()
    reached: set[Span] = set()
    for span in spans.all:
        if span.node is not None:
            reached.update(span.layers)
        elif span.calls:
            calls[span.rows[-1]] += span.calls
    calls.update(layer.key._replace(backward=True) for layer in reached if layer.key)
    return calls


def _in_order(paths: list[Rows]) -> Iterator[tuple[Key, int]]:
    """Each row with its depth, below the row in which it first ran."""
    inside: defaultdict[Key | None, list[Key]] = defaultdict(list)
    placed = set()
    for rows in paths:
        outer = None
        for key in (row._replace(backward=False) for row in rows):
            if key not in placed:
                placed.add(key)
                inside[None if key.kind in _LAST else outer].append(key)
            outer = key
    stack = [(key, 0) for key in sorted(inside[None], key=lambda key: (key.kind in _LAST, key == _REST))[::-1]]
    while stack:
        key, depth = stack.pop()
        yield key, depth
        stack += [(inner, depth + 1) for inner in reversed(inside[key])]
