"""Times the garbage collector, and notes the line on which its long collections start.

Python runs a signal's handler in the next Python code of the main thread, and ignores any exception in a callback of
the collector. So a callback in Python would swallow a Ctrl-C, or a SIGTERM handler's `sys.exit`, that came during a
collection. The callback here is made of builtins alone. It stores the times, and has Python count them afterwards.
"""

import atexit
import ctypes
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat, starmap
from operator import itemgetter
from threading import current_thread, get_ident, main_thread
from time import monotonic
from typing import Any

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.script_notes import notes_of
from rankwatch.probe.timing.clock import GC_SECONDS

LONG_SECONDS = 0.001  # Finding the line takes a few percent of a collection this long.
MAX_UNCOUNTED = 1024  # Collections wait to be counted during one call into C, such as unpickling a large data set.

_Collection = tuple[float, float, int]  # Its start, its end, and the thread that ran it.


def install(context: HookContext, hook: Hook) -> None:
    collections = _Collections(context, hook)
    context.chores.append(hook.guarded(collections.follow_thread))
    atexit.register(collections.stop)  # Python collects again as it tears down its modules.


class _Collections:
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context, self._notes = context, notes_of(context)
        self._uncounted: deque[_Collection] = deque(maxlen=MAX_UNCOUNTED)
        self._count = hook.guarded(self._count_collections)
        self._is_on_main = True
        self._later = _Later(lambda: self._is_on_main and self._count())
        self._start(self._later.schedule)

    def follow_thread(self) -> None:
        """If the main thread doesn't train, it may never run Python. Then count in the callback itself."""
        if (is_on_main := current_thread() is main_thread()) != self._is_on_main:
            self._is_on_main = is_on_main
            self.stop()
            self._uncounted = deque(maxlen=MAX_UNCOUNTED)  # The other thread may still be emptying the old one.
            self._start(self._later.schedule if is_on_main else self._count)

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def _start(self, then: Callable[[], object]) -> None:
        self._callback = _callback(self._uncounted, then)
        gc.callbacks.append(self._callback)

    def _count_collections(self) -> None:
        timeline, uncounted, long_seconds = self._context.timeline, self._uncounted, 0.0
        while uncounted:
            started_at, ended_at, thread = uncounted.popleft()
            timeline.clock.count_runtime(GC_SECONDS, seconds := ended_at - started_at)
            if seconds >= LONG_SECONDS and thread == timeline.thread:
                long_seconds += seconds
        if long_seconds and timeline.steps and get_ident() == timeline.thread:
            self._notes.charge_caller("gc_line", long_seconds)


class _Later:
    """`schedule()` has the main thread call a function between two bytecodes, as it would call a signal's handler.

    `Py_AddPendingCall` takes a C function of one pointer. `PyObject_IsTrue` is one, and it calls `__bool__`.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

        class Pending:
            __bool__ = staticmethod(_untraced(self._call) if sys.version_info[:2] == (3, 11) else self._call)

        self.schedule = partial(
            ctypes.pythonapi["Py_AddPendingCall"], ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(Pending())
        )

    def _call(self) -> bool:
        try:  # noqa: SIM105 - `suppress` would itself need more frames.
            self._function()
        except RecursionError:  # The script is close to the limit, and would get this error in its own code.
            pass
        return False  # Python takes any other result of a pending call for an error.


def _untraced(function: Callable[[], bool]) -> Callable[[], bool]:
    """Calls the function with `sys.settrace` suspended, and runs no Python code before that.

    In Python 3.11, traced code in a pending call loops forever on entering a function if another pending call is
    waiting. `sys.call_tracing` restores the tracing afterwards, even after an exception.
    """
    thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    suspend = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))
    calls = zip(map(suspend, _results(thread_state)), _results(function), strict=True)
    return partial(sys.call_tracing, next, (map(itemgetter(1), calls),))


def _callback(collections: deque[_Collection], then: Callable[[], object]) -> Callable[[str, Any], object]:
    """A callback for the collector that appends each collection, and calls `then`. It runs no Python code itself.

    The collector passes it "start" or "stop". It gets the property of that name, which advances an iterator.
    """
    starts = deque([monotonic()], maxlen=1)
    collection = zip(_results(partial(starts.__getitem__, 0)), _results(monotonic), _results(get_ident), strict=True)

    class Stages:
        start = property(partial(next, map(starts.append, _results(monotonic))))
        stop = property(partial(next, zip(map(collections.append, collection), _results(then), strict=True)))

    return partial(getattr, Stages())


def _results(function: Callable[[], Any]) -> Iterator[Any]:
    """Calls the function for each item, without end."""
    return starmap(function, repeat(()))
