"""Writes to the job's stderr from a thread, so that a full pipe never blocks the agent."""

import logging
import queue
import threading
from contextlib import suppress

from rankwatch.base.text import line, write_stderr

MAX_QUEUED = 1000  # Far more than a job says. If nothing reads stderr, further lines are dropped.
FLUSH_SECONDS = 2.0  # How long an exiting agent waits for a blocked stderr.

_log = logging.getLogger(__name__)


class Console:
    def __init__(self) -> None:
        self._queue: queue.Queue[str | None] = queue.Queue(MAX_QUEUED)
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._thread.start()

    def say(self, message: str) -> None:
        self.write(line(message))

    def write(self, text: str) -> None:
        _log.info("%s", text)
        with suppress(queue.Full):
            self._queue.put_nowait(text)

    def wait_until_written(self) -> None:
        self._queue.join()

    def close(self) -> None:
        with suppress(queue.Full):
            self._queue.put_nowait(None)
        self._thread.join(FLUSH_SECONDS)

    def _drain(self) -> None:
        while (text := self._queue.get()) is not None:
            write_stderr(text)
            self._queue.task_done()
