"""Writes the run folder from a thread, since the disk may be slow, full or gone."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rankwatch.runs import run_folder
from rankwatch.runs.step_log import Entry, StepLog

MAX_QUEUED_BYTES = 16 * 1024 * 1024  # Bounds the memory that steps take while they wait for a stuck disk.

_log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self.path = path
        self._say = say
        self._step_log = StepLog(path / run_folder.STEPS)
        self._changed = threading.Condition()
        self._files: dict[str, bytes | None] = {}  # Only the newest content of each is kept.
        self._entries: deque[Entry] = deque()
        self._discard_after: int | None = None
        self._busy = False
        self._has_dropped = False
        self._failures: set[tuple[type, int | None]] = set()  # Each kind of error that has been logged.
        threading.Thread(target=self._work, name="recorder", daemon=True).start()

    def save(self, name: str, content: bytes | None) -> None:
        """Queue a file's new content. None removes the file."""
        with self._changed:
            self._files[name] = content
            self._changed.notify_all()

    def extend(self, entries: list[Entry]) -> None:
        """Queue entries for the step log. Those that don't fit the queue are dropped, and the console says so."""
        with self._changed:
            for entry in entries:
                if len(self._entries) * len(entry.values) < MAX_QUEUED_BYTES:
                    self._entries.append(entry)
                elif not self._has_dropped:
                    self._has_dropped = True
                    self._say(f"{self.path} is too slow to write to, so it lacks some steps from {entry.step} on.")
            self._changed.notify_all()

    def discard_after(self, step: int) -> None:
        """Remove the later steps from the step log, and from the queue."""
        with self._changed:
            self._entries = deque(entry for entry in self._entries if entry.step <= step)
            self._discard_after = step
            self._changed.notify_all()

    def flush(self, timeout_seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(self.is_idle, timeout_seconds)

    def is_idle(self) -> bool:
        return not (self._busy or self._has_work())

    def _has_work(self) -> bool:
        return bool(self._files or self._entries) or self._discard_after is not None

    def _work(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(self._has_work)
                files, entries = self._files, list(self._entries)
                self._files, self._busy = {}, True
                self._entries.clear()
                discard_after, self._discard_after = self._discard_after, None
            if discard_after is not None:
                with self._reporting_errors(run_folder.STEPS):
                    self._step_log.discard_after(discard_after)
            self._write(files, entries)

    def _write(self, files: dict[str, bytes | None], entries: list[Entry]) -> None:
        if entries:  # First, so that the step log is never behind the state that a restarted hub resumes from.
            with self._reporting_errors(run_folder.STEPS):
                self._step_log.append(entries)
        for name, content in files.items():
            with self._reporting_errors(name):
                if content is None:
                    (self.path / name).unlink(missing_ok=True)
                else:
                    run_folder.replace_file(self.path / name, content)

    @contextmanager
    def _reporting_errors(self, name: str) -> Iterator[None]:
        """Swallow any exception, so that the other files are still written and this one is tried again later.

        The console gets the first, and the log gets the first of each kind.
        """
        try:
            yield
        except Exception as error:
            if not self._failures:
                reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
                self._say(f"can't write to {self.path} ({reason}). Metrics and training go on.")
            if (kind := (type(error), getattr(error, "errno", None))) not in self._failures:
                self._failures.add(kind)
                _log.exception("can't write %s", name)
