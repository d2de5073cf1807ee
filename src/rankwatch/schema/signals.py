"""Keeps the agent and the hub alive when a scheduler signals every process of a job, and notes the signal.

The stop signals stay blocked in those processes from their first instruction. Their children, such as py-spy and the
store client, inherit that.
"""

import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rankwatch.schema.ending import STOP_SIGNALS, ReceivedSignal


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals in this thread for a moment, so that a process it starts begins with them blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class SignalWatch:
    """Blocks signals permanently, and remembers the last one that arrived. Create it on the main thread."""

    def __init__(self, numbers: Iterable[int] = STOP_SIGNALS) -> None:
        self._numbers = tuple(numbers)
        self._last: tuple[int, float] | None = None
        signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        for number in self._numbers:
            signal.signal(number, self._note)  # A thread that a library started earlier may not have it blocked.

    def latest(self) -> ReceivedSignal | None:
        """Return the last signal, if any. Call it often: a signal's age counts from the call that first finds it."""
        for number in signal.sigpending().intersection(self._numbers):
            signal.sigtimedwait([number], 0)
            self._note(number)
        return ReceivedSignal(self._last[0], time.monotonic() - self._last[1]) if self._last else None

    def _note(self, number: int, _frame: object = None) -> None:
        self._last = int(number), time.monotonic()
