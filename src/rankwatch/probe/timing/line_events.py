"""Reports the lines that a few chosen functions run, and calls of a model, without slowing any other function.

Python 3.12 has `sys.monitoring` for this. Python 3.11 has only `sys.settrace`, which slows all code, so there tracing
is turned off for the length of each call to another function. Python 3.10 isn't supported: its tracing copies a
frame's variables, which would keep tensors alive. This module doesn't import torch.
"""

import inspect
import sys
from collections.abc import Callable, Collection
from functools import lru_cache
from threading import get_ident
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

OnFrame = Callable[[FrameType], object]

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_FREE_TOOL_IDS = (4, 3)  # `sys.monitoring` reserves the others for debuggers, coverage, profilers and optimizers.


class LineEvents:
    """Calls `on_line` for each line of the followed functions, on the thread that started it.

    `on_entry` is called as one of the `entries` begins, but only in a search or while `await_entry` is on. After
    `allowance` events it stops by itself, and calls `on_overrun`.
    """

    def __init__(self, on_line: OnFrame, on_entry: OnFrame, on_overrun: Callable[[], object]) -> None:
        self._on_line, self._on_entry, self._on_overrun = on_line, on_entry, on_overrun
        self.entries: Collection[CodeType] = ()
        self.allowance = 0
        self.running = False
        self._codes: Collection[CodeType] = ()
        self._thread = 0
        self._awaits_entry = False

    def start(self, codes: Collection[CodeType]) -> bool:
        """Follow these functions. With none, search for entries. Returns False if another tool is in the way."""
        self.stop()
        self._codes, self._thread, self._awaits_entry = codes, get_ident(), not codes
        self.running = self._attach()
        return self.running

    def stop(self) -> None:
        if self.running:
            self.running = False
            self._detach()

    def is_intact(self) -> bool:
        """Whether the followed functions' next lines will be reported."""
        return self.running

    def await_entry(self, wanted: bool) -> None:
        self._awaits_entry = wanted

    def _attach(self) -> bool:
        return False

    def _detach(self) -> None:
        pass

    def _spend(self) -> bool:
        """Count an event, and return whether to handle it."""
        if not self.running or get_ident() != self._thread:
            return False
        self.allowance -= 1
        if self.allowance < 0:
            self.stop()
            self._on_overrun()
        return self.running


class _Monitoring(LineEvents):
    _api: Any = getattr(sys, "monitoring", None)
    _tool = 0

    def await_entry(self, wanted: bool) -> None:
        if self.running and wanted != self._awaits_entry:
            self._awaits_entry = wanted
            self._listen(self.entries, self._api.events.PY_START * wanted)

    def _attach(self) -> bool:
        api = self._api
        self._tool = next((tool for tool in _FREE_TOOL_IDS if api.get_tool(tool) is None), 0)
        if not self._tool:
            return False
        api.use_tool_id(self._tool, "rankwatch")
        api.register_callback(self._tool, api.events.LINE, self._line)
        api.register_callback(self._tool, api.events.JUMP, self._jump)
        api.register_callback(self._tool, api.events.PY_START, self._entry)
        self._listen(self._codes, api.events.LINE | api.events.JUMP)
        self._listen(self.entries, api.events.PY_START * self._awaits_entry)
        return True

    def _detach(self) -> None:
        self._listen((*self._codes, *self.entries), 0)
        self._api.free_tool_id(self._tool)

    def _listen(self, codes: Collection[CodeType], events: int) -> None:
        for code in codes:
            self._api.set_local_events(self._tool, code, events)

    def _line(self, _code: CodeType, _line: int) -> None:
        if self._spend():
            self._on_line(sys._getframe(1))

    def _jump(self, code: CodeType, source: int, target: int) -> object:
        """Report a loop within one line, such as a comprehension, as `sys.settrace` does. Ignore any other jump."""
        if target > source or not _is_one_line(code, source, target):
            return self._api.DISABLE
        if self._spend():
            self._on_line(sys._getframe(1))
        return None

    def _entry(self, _code: CodeType, _offset: int) -> None:
        if self._spend():
            self._on_entry(sys._getframe(1))


@lru_cache(maxsize=64)
def _is_one_line(code: CodeType, first: int, second: int) -> bool:
    """Whether the instructions at two offsets are on the same line."""
    return len({line for start, end, line in code.co_lines() if start <= first < end or start <= second < end}) == 1


class _Tracing(LineEvents):
    """Each start or stop has a new `_turn`, so that a call that returns after it resumes nothing."""

    _turn = 0

    def __init__(self, on_line: OnFrame, on_entry: OnFrame, on_overrun: Callable[[], object]) -> None:
        super().__init__(on_line, on_entry, on_overrun)
        # One bound method, kept for good. Python may collect garbage between reading the trace function and calling
        # it. If a callback or finalizer then turns tracing off, a method that only Python held is used after its free.
        self._trace = self._call

    def is_intact(self) -> bool:
        """Tracing stays off if a frame outlives its call, as when a traceback holds it."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if isinstance(mark := frame.f_trace, _ResumeOnReturn) and mark.turn == self._turn:
                return True
            frame = frame.f_back
        return sys.gettrace() is self._trace

    def resume(self, turn: int) -> None:
        # A debugger may have taken over during the call.
        if turn == self._turn and get_ident() == self._thread and sys.gettrace() is None:
            sys.settrace(self._trace)

    def _attach(self) -> bool:
        if sys.gettrace() not in (None, self._trace):
            return False
        self._turn += 1
        callee = None
        stack = [frame for frame, _ in walk_stack(sys._getframe(1))]  # Holding this frame would make a cycle.
        for frame in reversed(stack):
            if frame.f_code in self._codes:
                frame.f_trace, callee = self._line, None
            elif callee is None:
                callee = frame
        if self._codes and callee is not None and not callee.f_code.co_flags & _RESUMABLE:
            callee.f_trace = _ResumeOnReturn(self, self._turn)
        else:
            sys.settrace(self._trace)
        return True

    def _detach(self) -> None:
        self._turn += 1
        if sys.gettrace() is self._trace:
            sys.settrace(None)

    def _call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        if not self._spend():
            sys.settrace(None)
            return None
        code = frame.f_code
        if code in self._codes:
            return self._line
        if self._awaits_entry:
            if code in self.entries:
                self._on_entry(frame)
                if not self.running or sys.gettrace() is None:
                    return None
            elif not self._codes or code.co_name == "__call__":
                return None
        if code.co_flags & _RESUMABLE:  # Its frame outlives a `yield`, so it has to run traced.
            return self._count
        sys.settrace(None)
        return _ResumeOnReturn(self, self._turn)

    def _line(self, frame: FrameType, event: str, _argument: object) -> None:
        if event == "line" and self._spend():
            self._on_line(frame)

    def _count(self, _frame: FrameType, _event: str, _argument: object) -> None:
        self._spend()


class _ResumeOnReturn:
    """Turns tracing back on when a call returns. It is the frame's `f_trace`, so it is freed along with the frame."""

    __slots__ = ("_tracing", "turn")

    def __init__(self, tracing: _Tracing, turn: int) -> None:
        self._tracing, self.turn = tracing, turn

    def __call__(self, *_event: object) -> None:
        """Ignore the frame's events, which come if something turns tracing on during the call."""

    def __del__(self) -> None:
        self._tracing.resume(self.turn)


def line_events(on_line: OnFrame, on_entry: OnFrame, on_overrun: Callable[[], object]) -> LineEvents:
    """The implementation for this Python. Before 3.11.1, it never starts."""
    # 3.11.0 frees a frame while it is still the current one, so `_ResumeOnReturn` would run on top of a dead frame.
    version = tuple(sys.version_info[:3])
    kind = LineEvents if version < (3, 11, 1) else _Tracing if version < (3, 12) else _Monitoring
    return kind(on_line, on_entry, on_overrun)
