"""Nests a window's ranges and autograd nodes as they ran, and finds the table rows that each one's cost goes to."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankwatch.profiling.events import Operation
from rankwatch.schema.profile import RowKind

LABEL = "rankwatch#"  # The range's index follows it, since a module's name is known only when the window is over.
_LAYERS = (RowKind.MODULE, RowKind.COMPILED)
_TORCH_RANGES = {"Optimizer.step#": "(optimizer)", "enumerate(DataLoader)#": "(data)"}


@dataclass(slots=True)
class Range:
    kind: RowKind
    subject: Any  # A module, or a name.
    first_node: int = 0
    end_node: int = 0
    calls: int = 1  # 0 for a section that began before the window.
    in_backward: bool = False


class Key(NamedTuple):
    """Identifies a row of the profile's table."""

    kind: RowKind
    name: str
    folded: str
    backward: bool = False

    @classmethod
    def other(cls, name: str, backward: bool = False) -> "Key":
        return cls(RowKind.OTHER, name, name, backward)


@dataclass(slots=True, eq=False)
class Span:
    """The time for which one range or one autograd node ran."""

    start: int
    end: int
    thread: int
    key: Key | None = None  # None for an autograd node.
    range: Range | None = None
    node: tuple[int, int] | None = None
    parent: "Span | None" = None
    rows: tuple[Key, ...] = ()  # Its cost is in the total of each of these, and in the self cost of the last.
    layers: tuple["Span", ...] = ()  # The calls of the layers that it is work for, outermost first.
    outside: tuple[Key, ...] | None = None  # In a backward pass: the rows around that pass.
    calls: int = 0


class Innermost:
    """Finds the innermost of the nested intervals around a point. They must be given in the order of their starts."""

    def __init__(self, intervals: Iterable[tuple[int, int, Span]]) -> None:
        self._points: list[int] = []
        self._spans: list[Span | None] = []
        self._open: list[tuple[int, Span]] = []
        for start, end, span in intervals:
            self._close(start)
            self._open.append((min(end, self._open[-1][0]) if self._open else end, span))
            self._points.append(start)
            self._spans.append(span)
        self._close(None)

    def at(self, point: int) -> Span | None:
        index = bisect_right(self._points, point)
        return self._spans[index - 1] if index else None

    def _close(self, point: int | None) -> None:
        while self._open and (point is None or self._open[-1][0] <= point):
            self._points.append(self._open.pop()[0])
            self._spans.append(self._open[-1][1] if self._open else None)


class Spans:
    """All spans of a window, nested and assigned to their rows."""

    def __init__(
        self, operations: Iterable[Operation], marked: Mapping[str, tuple[Key, Range]], start: Operation, end: int
    ) -> None:
        """`marked` has the ranges by label. `start` is the window's first mark, and `end` is its last step's end."""
        self.root = Span(start.end, end, start.thread)
        spans = (span for op in operations if start.end <= op.start < end and (span := _span(op, marked, end)))
        self.all = sorted(spans, key=lambda span: (span.start, -span.end))
        threads: dict[int, list[Span]] = {start.thread: [self.root]}
        for span in self.all:
            threads.setdefault(span.thread, []).append(span)
        for own in threads.values():
            _nest(own)
        self._by_time = {thread: Innermost((s.start, s.end, s) for s in own) for thread, own in threads.items()}
        self._by_node = {
            thread: Innermost((s.range.first_node, s.range.end_node, s) for s in own if s.range is not None)
            for thread, own in threads.items()
        }
        self._last_forward: dict[Key, Span] = {}
        self._last_node: dict[int, Span] = {}  # By thread.
        for span in self.all:
            # On a GPU autograd has a thread of its own, for which the training thread waits.
            parent = span.parent = span.parent or self.at(start.thread, span.start) or self.root
            if span.key is None:
                self._place_node(span, parent)
            else:
                self._place_range(span, span.key, parent)

    def at(self, thread: int, time: int) -> Span | None:
        """The innermost span at a time, on this thread or else on the training thread. None outside the window."""
        found = self._by_time[thread].at(time) if thread in self._by_time else None
        return found or self._by_time[self.root.thread].at(time)

    def _place_node(self, span: Span, parent: Span) -> None:
        """Charge an autograd node to the layers whose forward pass made it."""
        assert span.node is not None
        thread, number = span.node
        if number < 0:  # A parameter's gradient is accumulated straight after the node that completed it.
            maker = self._last_node.get(span.thread)
        else:
            maker = self._by_node[thread].at(number) if thread in self._by_node else None
        self._last_node[span.thread] = span
        _place_in_backward(span, maker.layers if maker else (), parent)

    def _place_range(self, span: Span, key: Key, parent: Span) -> None:
        layers = parent.layers
        if key.kind in _LAYERS:
            if parent.key is None and parent.outside is not None and key in self._last_forward:
                layers = self._last_forward[key].layers[:-1]  # Checkpointing reruns it, under an unrelated node.
            if all(layer.key != key for layer in layers):  # A wrapper and what it wraps are one call.
                layers = (*layers, span)
            if parent.outside is not None:
                _place_in_backward(span, layers, parent)
                return
            self._last_forward[key] = span
        elif parent.outside is not None or (span.range is not None and span.range.in_backward):
            key = key._replace(backward=True)
        span.layers, span.outside = layers, parent.outside
        span.rows = (*(row for row in parent.rows if row != key), key)
        span.calls = 0 if key in parent.rows else span.range.calls if span.range else 1


def _span(operation: Operation, marked: Mapping[str, tuple[Key, Range]], end: int) -> Span | None:
    span = Span(operation.start, min(operation.end, end), operation.thread, node=operation.node)
    if operation.name in marked:
        span.key, span.range = marked[operation.name]
    elif "#" in operation.name and (name := _TORCH_RANGES.get(operation.name.partition("#")[0] + "#")):
        span.key = Key.other(name)
        if operation.end <= operation.start:  # The window ends inside the optimizer.
            span.end = end
    return span if span.key or span.node else None


def _nest(spans: list[Span]) -> None:
    stack: list[Span] = []
    for span in spans:
        while stack and stack[-1].end <= span.start:
            stack.pop()
        if stack:
            span.parent, span.end = stack[-1], min(span.end, stack[-1].end)
        stack.append(span)


def _place_in_backward(span: Span, layers: tuple[Span, ...], parent: Span) -> None:
    span.layers, span.outside = layers, parent.rows if parent.outside is None else parent.outside
    keys = [layer.key._replace(backward=True) for layer in layers if layer.key]
    span.rows = (*span.outside, *(keys or [Key.other("(other)", backward=True)]))
