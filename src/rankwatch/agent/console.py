"""Writes to the job's stderr from a thread, since whatever reads it may have stopped."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from rankwatch.base.text import line, write_stderr

MAX_QUEUED = 1000
FLUSH_SECONDS = 2.0


class Console:
    def __init__(self) -> None:
        self._queue: queue.Queue[tuple[str, Callable[[], None] | None] | None] = queue.Queue(MAX_QUEUED)
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._thread.start()

    def say(self, message: str) -> None:
        self.write(line(message))

    def write(self, text: str, on_written: Callable[[], None] | None = None) -> bool:
        """Returns whether there was room in the queue."""
        with suppress(queue.Full):
            self._queue.put_nowait((text, on_written))
            return True
        return False

    def close(self) -> None:
        with suppress(queue.Full):
            self._queue.put_nowait(None)
        self._thread.join(FLUSH_SECONDS)

    def _drain(self) -> None:
        while (item := self._queue.get()) is not None:
            text, on_written = item
            write_stderr(text)
            if on_written is not None:
                on_written()
