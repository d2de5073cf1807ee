"""Marks ranges for the profiler, and notes which of autograd's nodes were made in each.

The nodes' sequence numbers tell which module a part of the backward pass belongs to. Backward hooks aren't used,
because they add nodes to the graph and fail on in-place changes.
"""

from threading import get_ident
from typing import Any

import torch

from rankwatch.profiling.spans import LABEL, Range
from rankwatch.schema.profile import RowKind

_next_node = torch._C._autograd._get_sequence_nr


class Ranges:
    def __init__(self) -> None:
        self.all: list[Range] = []
        self._open: dict[int, list[tuple[Range, Any]]] = {}  # By thread.

    def enter(self, kind: RowKind, subject: object, calls: int = 1) -> None:
        if not torch.autograd._profiler_enabled():  # It is on only in the thread that started it, and autograd's.
            return
        # Not `record_function`: that is an operator, so it costs more and dispatch modes would see it.
        record = torch._C._profiler._RecordFunctionFast(f"{LABEL}{len(self.all)}")
        node = _next_node()
        self.all.append(Range(kind, subject, node, node, calls, torch._C._current_graph_task_id() != -1))
        self._open.setdefault(get_ident(), []).append((self.all[-1], record))
        record.__enter__()

    def leave(self, kind: RowKind, subject: object = None) -> None:
        """End this thread's innermost such range, and any that was left open inside it."""
        stack = self._open.get(get_ident(), [])
        for depth in reversed(range(len(stack))):
            found = stack[depth][0]
            if found.kind is kind and (subject is None or found.subject is subject):
                _close(stack, depth)
                return

    def innermost(self) -> object:
        stack = self._open.get(get_ident())
        return stack[-1][0].subject if stack else None

    def mark(self) -> int:
        """Mark this moment with an empty range, and return the range's index."""
        index = len(self.all)
        self.enter(RowKind.OTHER, "(end of step)")
        self.leave(RowKind.OTHER)
        return index

    def close(self) -> None:
        _close(self._open.get(get_ident(), []), 0)


def _close(stack: list[tuple[Range, Any]], depth: int) -> None:
    while len(stack) > depth:
        ended, record = stack.pop()
        record.__exit__(None, None, None)
        ended.end_node = _next_node()
